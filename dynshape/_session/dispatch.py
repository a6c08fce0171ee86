"""The request path: from the shapes of a request to its route, by one dictionary lookup."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

from dynshape._errors import ConfigError
from dynshape._serve.feeds import FeedError, checked
from dynshape._serve.merging.many import answers
from dynshape._serve.routes import Feeds, Route
from dynshape._session.engine import Engine
from dynshape._session.recorder import Recorder

_MOST_ROUTES = 2048
_MOST_GROWING_ROUTES = 64  # Where a cache grows, each token has a shape of its own.

_Found = tuple[Route, tuple[int, ...]]  # With the size of each dim, for the record of traffic.


@contextmanager
def _as_request(index: int) -> Iterator[None]:
    """An error keeps its type, and says which request of a list it belongs to."""
    try:
        yield
    except Exception as error:
        error.args = (f"Request {index}: {error}",)
        raise


class Dispatcher:
    def __init__(self, engine: Engine) -> None:
        self.runs = 0
        self.closed = False
        self._engine = engine
        self._outputs = [value.name for value in engine.proto.graph.output]
        self._known_outputs = frozenset(self._outputs)
        self._routes: dict[Any, _Found] = {}
        grows = engine.state and engine.state.growing
        dims = engine.signature.dims
        self.traffic = Recorder(dims, capacity=_MOST_ROUTES) if grows else Recorder(dims)
        self._most_routes = _MOST_GROWING_ROUTES if grows else _MOST_ROUTES
        places = {dim: (x.name, axis) for x, axis, dim in reversed([*engine.signature.axes()])}
        self._places = [places[dim] for dim in engine.signature.dims]
        self._running: list[None] = []  # A count that needs no lock.

    def run(self, output_names: Iterable[str] | None, feeds: Feeds, options: Any) -> list[Any]:
        self._running.append(None)
        try:
            try:
                found = self._routes.get(tuple([(n, a.shape, a.dtype) for n, a in feeds.items()]))
            except (AttributeError, TypeError):
                found = None
            if found is None or self.closed:
                feeds, found = self._find(feeds)
            route, sizes = found
            names = self.selected(output_names) if output_names else self._outputs
            results = route.run(names, feeds, options)
        finally:
            self._running.pop()
            if self.closed:
                self.close()
        self.runs += 1
        self.traffic.add(sizes)
        return results

    def run_many(
        self, output_names: Iterable[str] | None, requests: Iterable[Feeds], options: Any
    ) -> list[list[Any]]:
        if isinstance(requests, Mapping):
            raise FeedError("run_many takes a list of input feeds; got one. Use `run` for it.")
        names, results = self.selected(output_names), []
        routed: list[tuple[Feeds, _Found]] = []
        self._running.append(None)
        try:
            for given in requests:
                with _as_request(len(routed)):
                    feeds, found = self._find(given)
                if not isinstance(requests, Sequence):  # A generator may refill the same arrays.
                    feeds = {name: copy(value) for name, value in feeds.items()}
                routed.append((feeds, found))
            served = answers(names, [(route, feeds) for feeds, (route, _) in routed], options)
            for index, (_, (_, sizes)) in enumerate(routed):
                with _as_request(index):
                    results.append(next(served))
                self.runs += 1
                self.traffic.add(sizes)
        finally:
            self._running.pop()
            if self.closed:
                self.close()
        return results

    def selected(self, output_names: Iterable[str] | None) -> list[str]:
        names = list(output_names or ())
        if not self._known_outputs.issuperset(names):
            unknown = next(name for name in names if name not in self._known_outputs)
            raise FeedError(f"Invalid output name:{unknown}. The outputs are {self._outputs}.")
        return names or self._outputs

    def open_engine(self) -> Engine:
        if self.closed:
            raise ConfigError("The session is closed. Create a new one.")
        return self._engine

    def close(self) -> None:
        """If requests are running, the last of them frees the graphs."""
        self.closed = True
        if not self._running:
            self._routes.clear()
            self._engine.close()

    def _find(self, given: Feeds) -> tuple[Feeds, _Found]:
        engine = self.open_engine()
        feeds, shapes = checked(engine.signature, given)
        key = tuple((n, s, None if s is None else feeds[n].dtype) for n, s in shapes.items())
        if (found := self._routes.get(key)) is None:
            sizes = tuple(feeds[name].shape[axis] for name, axis in self._places)
            found = engine.route(feeds, shapes), sizes
            if len(self._routes) >= self._most_routes:
                self._routes.clear()
            self._routes[key] = found
        return feeds, found
