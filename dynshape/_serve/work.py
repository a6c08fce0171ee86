"""A route is how requests of one shape are served. It is built once, and then only run.

The *work* of a request is a generator. Wherever it can share a run, it yields its pieces, and goes
on once they have their outcomes. So any number of requests, or the tiles of one, can be driven side
by side, whatever stages and detours each of them takes.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

from dynshape._errors import DynshapeError
from dynshape._runtime import RUN_ERRORS

Feeds = Mapping[str, Any]
Result = TypeVar("Result")

RUN_FAILURES: tuple[type[Exception], ...] = (*RUN_ERRORS, MemoryError)
# These belong to a request. Any other exception, such as a signal handler's, belongs to its thread.
REQUEST_ERRORS: tuple[type[Exception], ...] = (DynshapeError, *RUN_FAILURES)


class Server(Protocol):
    def run(self, pieces: Sequence["Piece"], /) -> None:
        """Give each piece its outcome. They all have the same run options."""


@dataclass(slots=True, eq=False)
class Piece:
    """A part of a request that fits one segment of a row. It ends with `results` or an `error`."""

    server: Server
    shape: Any  # What its server has worked out for pieces of these sizes.
    names: list[str]
    feeds: Feeds
    options: Any
    results: list[Any] | None = None
    error: Exception | None = None

    @property
    def is_done(self) -> bool:
        return self.results is not None or self.error is not None


Work: TypeAlias = Generator[Sequence[Piece], None, Result]


class Route(ABC):
    __slots__ = ()

    @abstractmethod
    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        """The outputs of these names, at real size. `options` are onnxruntime's RunOptions."""

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        return drive(self.work(names, feeds, options))


class DirectRoute(Route):
    """A route that shares no run."""

    __slots__ = ()

    @abstractmethod
    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]: ...

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        yield from ()
        return self.run(names, feeds, options)


def drive(work: Work[Result]) -> Result:
    """Do some work to its end."""
    while True:
        try:
            pieces = next(work)
        except StopIteration as end:
            result: Result = end.value
            return result
        groups: dict[tuple[Server, int], list[Piece]] = {}
        for piece in pieces:
            groups.setdefault((piece.server, id(piece.options)), []).append(piece)
        for (server, _), group in groups.items():
            server.run(group)


def together(
    works: Iterable[Work[Any]], tolerated: tuple[type[Exception], ...] = ()
) -> Work[list[Any]]:
    """Several works as one, whose pieces can share runs. Its result lists theirs, in order.

    A work that fails with a `tolerated` error has that as its result, and the others go on.
    """
    pending, results = dict(enumerate(works)), dict[int, Any]()
    while pending:
        pieces: list[Piece] = []
        for number, work in list(pending.items()):
            try:
                pieces += next(work)
            except StopIteration as end:
                results[number] = end.value
            except tolerated as error:
                results[number] = error
            if number in results:
                del pending[number]
        if pieces:
            yield pieces
    return [results[number] for number in range(len(results))]


def numbered(error: Exception, number: int) -> Exception:
    """The same error, which now says which request of a list it belongs to."""
    error.args = (f"Request {number}: {error}",)
    return error
