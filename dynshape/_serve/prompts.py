"""A request with more new tokens than the largest bucket, run as several steps of its model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._config.state import CACHE_SWITCH
from dynshape._plan import Case, Plan, Shapes
from dynshape._plan.state import State
from dynshape._runtime import Run
from dynshape._serve.cell import Cell
from dynshape._serve.feeds import FeedError, checked
from dynshape._serve.resources import Resources
from dynshape._serve.work import DirectRoute, Feeds, Route
from dynshape._sizes import all_dims


class Cutter:
    """Feeds a model its tokens along `dim` a few at a time, and its state from piece to piece."""

    def __init__(self, state: State, dim: str) -> None:
        self.state, self.dim = state, dim
        # Of each input, the axes that hold the new tokens, and those that end with them.
        self.axes: dict[str, dict[int, bool]] = {}
        for each, axis, name in state.signature.axes():
            if dim in all_dims([state.size(name)]):
                self.axes.setdefault(each.name, {})[axis] = state.size(name) == state.size(dim)

    def count(self, feeds: Feeds) -> int:
        """The number of new tokens in a request."""
        name, axis = self.state.token_dims[self.dim]
        return int(feeds[name].shape[axis])

    def steps(
        self, run: Run, names: list[str], feeds: Feeds, lengths: Sequence[int], options: Any
    ) -> Iterator[dict[str, Any]]:
        """The results of each piece: the outputs of these names, and the state so far."""
        outputs = self.state.outputs
        asked, carried, start = list(dict.fromkeys([*names, *outputs])), dict(feeds), 0
        for length in lengths:
            piece = carried | self.cut(feeds, start, start + length, sum(lengths))
            results = dict(zip(asked, run(asked, piece, options), strict=True))
            for output, name in outputs.items():
                if not self.state.is_left_be(name, carried[name].shape, results[output].shape):
                    carried[name] = Cell.of(results[output])
                elif carried[name] is not feeds[name]:
                    results[output] = carried[name]  # An earlier piece has computed it.
            if CACHE_SWITCH in carried:
                carried[CACHE_SWITCH] = np.ones_like(feeds[CACHE_SWITCH])
            start += length
            yield results

    def cut(self, feeds: Feeds, start: int, end: int, count: int) -> dict[str, Any]:
        """The inputs that have tokens, for those from `start` to `end` of `count` new ones."""
        pieces = {}
        for name, axes in self.axes.items():
            corner = [slice(None)] * feeds[name].ndim
            for axis, only_new in axes.items():
                last = feeds[name].shape[axis] - (count - end)
                corner[axis] = slice(start if only_new else 0, last)
            pieces[name] = feeds[name][tuple(corner)]
        return pieces


class Prompts:
    """Cuts a long prompt. It stands above the branches, since its pieces may take several."""

    def __init__(
        self, resources: Resources, plan: Plan, route_of: Callable[[Feeds, Shapes], Route]
    ) -> None:
        self._signature, self._route_of = plan.signature, route_of
        self._cutters: list[Cutter] = []
        if (state := plan.state) and resources.policy.overflow == "split":
            self._case = case = plan.cases[state.case]
            limited = (name for name in state.token_dims if name in case.maxima)
            self._cutters = [Cutter(state, n) for n in limited if not case.is_independent(n)]

    def route(self, feeds: Feeds, shapes: Shapes) -> Route | None:
        """None unless the request has more new tokens than one graph takes."""
        for cutter in self._cutters:
            case = self._case
            if cutter.count(feeds) > 1 and len(lengths := _lengths(case, cutter, shapes)) > 1:
                _refuse_misfit(case, cutter, shapes)
                return InPieces(cutter, lengths, self._piece, _joints(case, cutter))
        return None

    def _piece(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        return self._route_of(*checked(self._signature, feeds)).run(names, feeds, options)


@dataclass(frozen=True, slots=True)
class InPieces(DirectRoute):
    """`joints` gives the axis along which the pieces of an output are joined, if it has tokens."""

    cutter: Cutter
    lengths: Sequence[int]
    serve: Run
    joints: Mapping[str, int]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        joints, state = self.joints, self.cutter.state
        cells = {**feeds, **{name: Cell.of(feeds[name]) for name in state.tensors}}
        joined: dict[str, list[Any]] = {name: [] for name in names if name in joints}
        for results in self.cutter.steps(self.serve, names, cells, self.lengths, options):
            for name, pieces in joined.items():
                pieces.append(results[name])
        results |= {name: np.concatenate(pieces, joints[name]) for name, pieces in joined.items()}
        for output, name in state.outputs.items():
            if isinstance(results[output], Cell) and not isinstance(feeds[name], Cell):
                results[output] = results[output].copy() if output in names else None
        return [results[name] for name in names]


def _joints(case: Case, cutter: Cutter) -> dict[str, int]:
    tokens = cutter.state.size(cutter.dim)
    shapes = {n: y.shape or () for n, y in case.outputs.items() if n not in cutter.state.outputs}
    return {name: shape.index(tokens) for name, shape in shapes.items() if tokens in shape}


def _lengths(case: Case, cutter: Cutter, shapes: Shapes) -> list[int]:
    """Each piece is as long as a bucket allows, beside the cache that it then finds."""
    sizes, cache_dims = cutter.state.sizes(shapes), cutter.state.cache_dims
    combinations = [c for stage in case.statics for c in stage.combinations if cutter.dim in c]
    left, lengths = sizes.pop(cutter.dim), []
    while left:
        holding = (c for c in combinations if all(sizes.get(n, 0) <= c[n] for n in c))
        most = max((c[cutter.dim] for c in holding), default=case.maxima[cutter.dim].size)
        lengths.append(length := min(left, most))
        left -= length
        sizes |= {name: sizes[name] + length for name in cache_dims & sizes.keys()}
    return lengths


def _refuse_misfit(case: Case, cutter: Cutter, shapes: Shapes) -> None:
    """Cutting could hide that the inputs disagree, and would find a full context late."""
    sizes = cutter.state.sizes(shapes)
    for each, axis, name in cutter.state.signature.axes():
        size = (shapes[each.name] or ())[axis]
        if axis in cutter.axes.get(each.name, ()) and size != sizes[name]:
            raise FeedError(f"{name} is {size} in {each.name}, and {sizes[name]} elsewhere.")
        if axis in cutter.axes.get(each.name, ()) and size < sizes[cutter.dim]:
            raise FeedError(f"{each.name} is too short for {sizes[cutter.dim]} new positions.")
    for name in case.excess(sizes):
        if name not in case.free:
            raise case.overflow(name, sizes[name])
