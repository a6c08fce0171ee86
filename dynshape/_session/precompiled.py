"""The engine of a session that is already static: its own `run`, with padding around it."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from onnx import ModelProto

from dynshape._compile.passes import Shapes, Signature, blank
from dynshape._errors import ConfigError, ShapeError
from dynshape._plan.state import StateShapes
from dynshape._runtime import Compiled, Job, Run, Slot
from dynshape._serve.buffers import PaddedInput, PaddedShapes, check_fills, corner_of
from dynshape._serve.padded import Padded
from dynshape._serve.routes import Feeds, Route
from dynshape._serve.stats import BucketStats, Counts
from dynshape._session.metadata import Interface


class Precompiled:
    """`axes` names, as `tensor:axis`, each input and output axis that a request may shorten."""

    def __init__(
        self,
        session: Any,
        run: Run,
        proto: ModelProto,
        axes: Mapping[str, str],
        pad_values: Mapping[str, Any],
    ) -> None:
        self.proto, self._session = proto, session
        self.interface = Interface.of(proto, session)
        self.providers = session.get_providers()
        self.provider_options = session.get_provider_options()
        self.session_options = session.get_session_options()
        self.counts = Counts()
        self.state: StateShapes | None = None
        self.clock: Iterator[int] = itertools.count()
        self._slot = Slot(Job("static", "static", _never), Compiled(run, True, 0.0, {}))
        self._shapes = {
            each.name: each.shape for each in (*session.get_inputs(), *session.get_outputs())
        }
        self._names: dict[tuple[str, int], str] = {}
        self._bucket: dict[str, int] = {}
        for key, name in axes.items():
            self._name_axis(key, name)
        declared = Signature.of(proto.graph)
        inputs = {
            n: replace(x, shape=x.shape and self._dims(n)) for n, x in declared.inputs.items()
        }
        self.signature = replace(declared, inputs=inputs)
        check_fills(self.signature, pad_values)
        self._fills = pad_values
        if unfed := self._bucket.keys() - self.signature.dims:
            raise ConfigError(
                f"axes: no input has an axis named {min(unfed)!r}, so it has no size."
            )

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        real: dict[str, int] = {}
        for each, axis, name in self.signature.axes():
            size = feeds[each.name].shape[axis]
            if real.setdefault(name, size) != size:
                raise ShapeError(f"{name} is {size} in {each.name}, but {real[name]} elsewhere.")
            if size > self._bucket.get(name, size):
                raise ShapeError(
                    f"{name} is {size}, and this static session holds {self._bucket[name]}. "
                    "Shorten the request, or wrap a session with a larger shape."
                )
        inputs = {}
        for name, shape in shapes.items():
            if shape is not None and name in self.signature.inputs:
                dtype, bucket = feeds[name].dtype, self._resized(name, self._bucket, shape)
                inputs[name] = PaddedInput(
                    dtype, shape, bucket, self._fills.get(name, blank(dtype))
                )
        corners = {}
        for value in self.proto.graph.output:
            whole = (None,) * len(self._shapes[value.name])
            corners[value.name] = corner_of(
                *(self._resized(value.name, s, whole) for s in (real, self._bucket))
            )
        padded = PaddedShapes(
            inputs, tuple(name for name in shapes if name not in inputs), {}, corners
        )
        return Padded(padded, self._slot, self)

    def warm(self, run: bool, progress: bool) -> None:
        if run and self._slot.compiled:
            inputs = self.signature.inputs.items()
            feeds = {name: np.zeros(self._shapes[name], each.dtype) for name, each in inputs}
            self._slot.compiled.run([value.name for value in self.proto.graph.output], feeds, None)

    def warm_in_background(self, run: bool, progress: bool, going: Callable[[], bool]) -> None:
        self.warm(run, progress)

    def link(self) -> NoReturn:
        raise ConfigError("A wrapped static session has one graph, so there is nothing to link.")

    def load(self, slot: Slot) -> NoReturn:
        _never()

    def buckets(self) -> tuple[BucketStats, ...]:
        return (BucketStats._of(self._slot, self._bucket, 0),)

    def sessions(self) -> list[Any]:
        return [self._session]

    def for_each(self, action: Callable[[Any], object]) -> None:
        action(self._session)

    def configuration(self) -> dict[str, Any]:
        raise ConfigError("A wrapped static session cannot be pickled. Wrap one in each process.")

    def close(self) -> None:
        self._slot.compiled = None

    def _name_axis(self, key: str, name: str) -> None:
        tensor, _, axis = str(key).rpartition(":")
        shape = self._shapes.get(tensor, ())
        if not axis.isdecimal() or int(axis) >= len(shape) or not isinstance(name, str):
            raise ConfigError(
                f"axes: {key!r}: {name!r} is not 'tensor:axis': 'name'. The model's inputs and "
                f"outputs are {self._shapes}."
            )
        size = shape[int(axis)]
        if not isinstance(size, int) or self._bucket.setdefault(name, size) != size:
            raise ConfigError(
                f"axes: {key!r} has the size {size!r}. The axes named {name!r} must all have one "
                "fixed size."
            )
        self._names[tensor, int(axis)] = name

    def _dims(self, tensor: str) -> tuple[int | str, ...]:
        if not all(isinstance(size, int) for size in self._shapes[tensor]):
            raise ConfigError(f"axes is for static sessions, and {tensor} is dynamic. Use dims.")
        return tuple(self._names.get((tensor, i), n) for i, n in enumerate(self._shapes[tensor]))

    def _resized(
        self, tensor: str, sizes: Mapping[str, int], others: tuple[Any, ...]
    ) -> tuple[Any, ...]:
        names = [self._names.get((tensor, axis)) for axis in range(len(others))]
        return tuple(sizes[n] if n else other for n, other in zip(names, others, strict=True))


def _never(*args: object) -> NoReturn:
    raise ConfigError("The session is closed. Create a new one.")
