"""A sequence of requests that hands its state from each to the next."""

import operator
import threading
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from itertools import repeat
from typing import Any, NoReturn, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from dynshape._config.state import CACHE_SWITCH, MASK, POSITIONS
from dynshape._errors import ConfigError, ShapeError
from dynshape._plan.state import State
from dynshape._plan.values import blank
from dynshape._serve.cell import Cell
from dynshape._serve.executor import Executor
from dynshape._serve.feeds import FeedError, checked
from dynshape._serve.work import REQUEST_ERRORS, Feeds, Work, numbered
from dynshape._session.workers import Workers


class Owner(Protocol):
    """The session of a stream, which stays open for as long as the stream refers to it."""

    _executor: Executor
    _workers: Workers


class Stream:
    """Plain onnxruntime, fed its own state outputs. `InferenceSession.stream` makes one.

    A step that fails leaves the state as it was. Streams are independent of each other.

    >>> stream = dynshape.InferenceSession("decoder.onnx").stream()
    >>> (logits,) = stream.run(["logits"], {"input_ids": [[5, 6, 7]]})
    >>> other = stream.fork()
    >>> other.truncate(1)
    >>> stream.length, other.length
    (3, 1)
    """

    def __init__(self, session: Owner, shapes: State, initial: Feeds | None = None) -> None:
        self._session, self._shapes = session, shapes
        self._outputs = [n for n in session._executor.plan.outputs if n not in shapes.outputs]
        # Each change replaces this dictionary in one assignment, which no interrupt can tear.
        self._cells: Mapping[str, Cell] | None = _initial(
            shapes, {} if initial is None else initial
        )
        self._lock = threading.Lock()

    def run(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """One step, for every input but the state. None asks for the outputs that are not state.

        If it leaves out `attention_mask` or `position_ids`, it gets ones and the next positions.
        """
        names, asked = self._names(output_names)
        with self._in_turn():
            feeds = self._completed(input_feed, self._open_cells())
            results = self._session._executor.run(asked, feeds, run_options)
            return self._commit(names, feeds, dict(zip(asked, results, strict=True)))

    def submit(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> Future[list[Any]]:
        """Start `run` on another thread. The steps of a stream run in the order of these calls."""
        names, asked = self._names(output_names)
        given = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed

        def step() -> Work[list[Any]]:
            with self._lock:
                feeds = self._completed(given, self._open_cells())
                results = yield from self._session._executor.work(asked, feeds, run_options)
                return self._commit(names, feeds, dict(zip(asked, results, strict=True)))

        return self._session._workers.submit(step, sequence=self)

    @property
    def state(self) -> dict[str, NDArray[Any]]:
        """Copies of the state inputs of the next step. A batch not yet known has one row."""
        with self._in_turn():
            cells = self._open_cells()
            cells = {**self._starting(cells, {}), **cells}
            return {name: cells[name].copy() for name in self._shapes.tensors if name in cells}

    @property
    def length(self) -> int:
        """The number of positions that the state holds. It is 0 if no state grows."""
        return self._shapes.length({name: x.shape for name, x in self._open_cells().items()})

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of the state that grows."""
        length, shapes = _whole(length, "truncate"), self._shapes
        if fault := shapes.positions.fault:
            raise ShapeError(
                f"truncate: {fault}. Fork the stream at the point that you may want to return to."
            )
        growing = {name: axis for name, (axis, _) in shapes.positions.found.items()}
        with self._in_turn():
            cells = self._open_cells()
            lengths = [cells[n].shape[i] if n in cells else 0 for n, i in growing.items()]
            held = min(lengths, default=0)
            if not 0 <= length <= held:
                raise ShapeError(f"truncate: the state has {held} positions; got {length}.")
            self._cells = {
                name: cell.resized(growing[name], length) if name in growing else cell
                for name, cell in cells.items()
            }

    def select(self, rows: Iterable[int]) -> None:
        """Make these rows of the batch its new rows, in this order. They may repeat."""
        if not isinstance(rows, Iterable) or not (chosen := [_whole(n, "select") for n in rows]):
            raise ShapeError(f"select takes a list of rows, such as [2, 0, 0]; got {rows!r}.")
        if fault := self._shapes.rows.fault:
            raise ShapeError(
                f"select: {fault}. Start a stream from the rows of `state` that you want."
            )
        axes = self._shapes.rows.found
        with self._in_turn():
            cells, indices = self._open_cells(), {}
            for name in axes.keys() & cells.keys():
                axis, width = axes[name]
                count = cells[name].shape[axis] // width
                if not all(0 <= row < count for row in chosen):
                    raise ShapeError(f"select: the state has {count} rows; got {chosen}.")
                if isinstance(self._shapes.tensors[name].shape[axis], int) and len(chosen) != count:
                    raise ShapeError(f"select: the model always has {count} rows; got {chosen}.")
                indices[name] = np.add.outer(np.multiply(chosen, width), range(width)).ravel()
            taken = {name: cells[name].taken(own, axes[name][0]) for name, own in indices.items()}
            self._cells = {**cells, **taken}

    def fork(self) -> Self:
        """A new stream with a copy of this state."""
        with self._in_turn():
            other = object.__new__(type(self))
            vars(other).update(vars(self))
            other._cells = {name: Cell.of(x.copy()) for name, x in self._open_cells().items()}
        other._lock = threading.Lock()
        return other

    def close(self) -> None:
        """Free the state."""
        with self._lock:
            self._cells = None

    def __copy__(self) -> Self:
        return self.fork()  # Two streams over one cache would overwrite each other's positions.

    def __deepcopy__(self, memo: object) -> Self:
        return self.fork()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A stream cannot be pickled. Store its `state`, and pass that to `session.stream`."
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _in_turn(self) -> threading.Lock:
        """Its lock, once the steps that were submitted earlier are done."""
        self._session._workers.wait_for(self)
        return self._lock

    def _names(self, output_names: Iterable[str] | None) -> tuple[list[str], list[str]]:
        """The outputs that the caller wants, and those together with the state's."""
        names = list(output_names or self._outputs)
        return names, list(dict.fromkeys([*names, *self._shapes.outputs]))

    def _commit(self, names: list[str], feeds: Feeds, results: Feeds) -> list[Any]:
        returned, self._cells = self._outcome(names, feeds, results)
        return returned

    def _outcome(
        self, names: list[str], feeds: Feeds, results: Feeds
    ) -> tuple[list[Any], dict[str, Cell]]:
        """From the results of a step: the caller's outputs, and the new state."""
        shapes = self._shapes
        new = {
            name: Cell.of(results[output])
            for output, name in shapes.outputs.items()
            if not shapes.is_unchanged(name, feeds[name].shape, results[output].shape)
        }
        returned = [
            result.copy() if name in shapes.outputs or isinstance(result, Cell) else result
            for name, result in zip(names, map(results.__getitem__, names), strict=True)
        ]
        return returned, {**self._open_cells(), **new}

    def _open_cells(self) -> Mapping[str, Cell]:
        if self._cells is None:
            raise ConfigError("The stream is closed. Create a new one.")
        return self._cells

    def _completed(self, given: Feeds, cells: Mapping[str, Cell]) -> dict[str, Any]:
        shapes = self._shapes
        if not isinstance(given, Mapping):
            raise FeedError(
                f"The input feed maps input names to arrays; got {type(given).__name__}."
            )
        for name in shapes.tensors.keys() & given.keys():
            if shapes.tensors[name].output or name in cells:
                raise FeedError(
                    f"{name} is state, which the stream feeds. Leave it out, or start a stream "
                    "with it in `initial`."
                )
        feeds = {**given, **cells}
        if len(cells) < len(shapes.tensors):
            feeds |= self._starting(cells, given)
        if any(name in shapes.fed and name not in feeds for name in (MASK, POSITIONS)):
            held = {
                name: feeds[name].shape
                for name in shapes.tensors
                if name not in given and name in feeds
            }
            feeds |= shapes.usual_inputs(held | _shapes_of(shapes, given))
        if CACHE_SWITCH in shapes.fed and CACHE_SWITCH not in feeds:
            switch = shapes.fed[CACHE_SWITCH]
            is_on = any(feeds[name].shape[axis] for name, axis in shapes.growing.items())
            feeds[CACHE_SWITCH] = np.full([1] * len(switch.shape or ()), is_on, switch.dtype)
        return feeds

    def _starting(self, cells: Mapping[str, Cell], given: Feeds) -> dict[str, Cell]:
        """The state that no step has made yet."""
        shapes = self._shapes
        known = {name: cell.shape for name, cell in cells.items()} | _shapes_of(shapes, given)
        return {
            name: Cell.of(np.full(shapes.first_shape(x, known), blank(x.dtype), x.dtype))
            for name, x in shapes.tensors.items()
            if x.output and name not in cells
        }


def step_together(
    session: Owner,
    streams: Iterable[Stream],
    output_names: Iterable[str] | None,
    input_feeds: Iterable[Feeds],
    run_options: Any,
) -> list[list[Any]]:
    """One step of each stream. If any of them fails, every stream keeps the state that it had.

    The locks are taken and freed, and the states assigned, each by one call that runs no Python
    code. So no signal handler can raise halfway through.
    """
    if not (streams := _own_streams(session, streams)):
        return session._executor.run_many(output_names, _one_for_each(input_feeds, 0), run_options)
    given, (names, asked) = (
        _one_for_each(input_feeds, len(streams)),
        streams[0]._names(output_names),
    )
    locks = [stream._in_turn() for stream in sorted(streams, key=id)]
    held: list[threading.Lock] = []
    releases = map(operator.methodcaller("release"), held)
    try:
        held.extend(filter(operator.methodcaller("acquire"), locks))
        requests: list[Feeds] = []
        for stream, feeds in zip(streams, given, strict=True):
            try:
                requests.append(stream._completed(feeds, stream._open_cells()))
            except REQUEST_ERRORS as error:
                raise numbered(error, len(requests)) from error.__cause__
        results = session._executor.run_many(asked, requests, run_options)
        outcomes = [
            stream._outcome(names, feeds, dict(zip(asked, own, strict=True)))
            for stream, feeds, own in zip(streams, requests, results, strict=True)
        ]
        returned = [outputs for outputs, _ in outcomes]
        deque(map(setattr, streams, repeat("_cells"), [cells for _, cells in outcomes]), 0)
        return returned
    finally:
        deque(releases, 0)


def _own_streams(session: Owner, given: Iterable[Stream]) -> list[Stream]:
    if not isinstance(given, Iterable):
        raise ConfigError(f"streams is a list of streams; got {type(given).__name__}.")
    numbers: dict[Stream, int] = {}
    for number, stream in enumerate(given):
        if not isinstance(stream, Stream) or stream._session._executor is not session._executor:
            raise ConfigError(f"streams[{number}] is not a stream of this session.")
        if numbers.setdefault(stream, number) != number:
            raise ConfigError(
                f"streams[{numbers[stream]}] and streams[{number}] are the same stream. "
                "A call takes one step of each."
            )
    return list(numbers)


def _one_for_each(input_feeds: Iterable[Feeds], count: int) -> list[Feeds]:
    if isinstance(input_feeds, Mapping):
        raise FeedError("run_many takes a list of input feeds; got one. Use `run` for it.")
    # A generator may refill the same arrays.
    given = list(input_feeds if isinstance(input_feeds, Sequence) else map(deepcopy, input_feeds))
    if len(given) != count:
        raise ConfigError(f"run_many got {len(given)} input feeds for {count} streams.")
    return given


def _initial(shapes: State, initial: Feeds) -> dict[str, Cell]:
    if not isinstance(initial, Mapping):
        raise ConfigError(f"initial maps state inputs to arrays; got {type(initial).__name__}.")
    if unknown := [name for name in initial if name not in shapes.tensors]:
        raise ConfigError(
            f"initial: no state input is {unknown[0]!r}. They are {[*shapes.tensors]}."
        )
    return {name: Cell.of(array.copy()) for name, array in _arrays(shapes, initial).items()}


def _shapes_of(shapes: State, feeds: Feeds) -> dict[str, tuple[int, ...]]:
    tensors = {name for name, x in shapes.signature.inputs.items() if x.dtype is not None}
    arrays = _arrays(shapes, {name: value for name, value in feeds.items() if name in tensors})
    return {name: array.shape for name, array in arrays.items()}


def _arrays(shapes: State, some: Feeds) -> dict[str, Any]:
    inputs = {name: shapes.signature.inputs[name] for name in some}
    return checked(replace(shapes.signature, inputs=inputs), some)[0]


def _whole(value: Any, method: str) -> int:
    if not isinstance(value, bool):  # A list of flags would pass for the rows 0 and 1.
        with suppress(TypeError):
            return operator.index(value)
    raise ShapeError(f"{method}: {value!r} is not a whole number.")
