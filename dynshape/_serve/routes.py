"""The ways to serve a request that is more than one run of one bucket."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dynshape._analysis import Analysis, Fact, Host, Static, Tensor
from dynshape._serve.buffers import Feeds
from dynshape._serve.compiler import Compiler
from dynshape._sizes import Point, Variable, all_dims, atom_of


class Route(Protocol):
    def __call__(self, names: list[str], feeds: Feeds, options: Any, /) -> list[Any]: ...


@dataclass(frozen=True)
class Chunks:
    """A request that is cut along a dim whose positions are independent."""

    stage: Static
    dim: str
    size: int
    most: int
    serve: Route

    def __call__(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        parts = []
        for start in range(0, self.size, self.most):
            part = dict(feeds)
            for name, fact in self.stage.inputs.items():
                if (axis := self._axis(fact)) is not None:
                    part[name] = feeds[name][
                        (slice(None),) * axis + (slice(start, start + self.most),)
                    ]
            parts.append(self.serve(names, part, options))
        axes = [self._axis(self.stage.outputs[name]) for name in names]
        return [
            pieces[0] if axis is None else np.concatenate(pieces, axis)
            for axis, pieces in zip(axes, zip(*parts, strict=True), strict=True)
        ]

    def _axis(self, fact: Fact) -> int | None:
        shape = fact.shape if isinstance(fact, Tensor) else ()
        return next((i for i, size in enumerate(shape) if self.dim in all_dims([size])), None)


@dataclass(frozen=True)
class Pipeline:
    """A split model. Sizes that the data decides are learnt, and checked, stage by stage."""

    analysis: Analysis
    sizes: Mapping[str, int]
    compiler: Compiler
    static: Callable[[Static, Mapping[str, int]], Route]

    def __call__(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        values, sizes = dict(feeds), dict(self.sizes)
        for stage in self.analysis.stages:
            produced = list(stage.outputs)
            given = {name: values[name] for name in stage.inputs if name in values}
            if isinstance(stage, Host):
                point = Point(sizes)
                given |= {f.name: f.evaluate(point) for f in stage.sizes if all_dims(f.elements)}
                results = self.compiler.on_cpu(stage)(produced, given, options)
            else:
                results = self.static(stage, sizes)(produced, given, options)
            values.update(zip(produced, results, strict=True))
            if fault := self._learn(stage.outputs, values, sizes):
                if all(sizes.values()):
                    self.compiler.warn_once(fault, f"A request runs wholly on the CPU, as {fault}.")
                return self.compiler.unpadded(names, feeds, options)
        return [values[name] for name in names]

    def _learn(self, facts: Mapping[str, Fact], values: Feeds, sizes: dict[str, int]) -> str | None:
        """Add the new sizes to `sizes`. Returns the assumption that they break, if any."""
        known = set(sizes)
        tensors = {name: fact for name, fact in facts.items() if isinstance(fact, Tensor)}
        for name, fact in tensors.items():
            for size, real in zip(fact.shape, values[name].shape, strict=False):
                if isinstance(variable := atom_of(size), Variable):
                    sizes.setdefault(variable.name, real)
        point = Point(sizes)
        for name, fact in tensors.items():
            sized = all_dims(fact.shape) <= sizes.keys()
            if not sized or values[name].shape != tuple(map(point, fact.shape)):
                return f"{name!r} does not have the shape {list(fact.shape)}"
        for each in self.analysis.requirements if len(sizes) > len(known) else ():
            dims = all_dims([each.condition])
            if not dims <= known and dims <= sizes.keys() and not point(each.condition):
                return str(each)
        return None
