"""A request with more new tokens than the largest bucket, run as several steps of its model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._config.state import CACHE_SWITCH
from dynshape._plan.state import StateShapes
from dynshape._runtime import Run, Slot
from dynshape._serve.cell import Cell
from dynshape._serve.routes import Feeds
from dynshape._sizes import all_dims


class Cutter:
    """Feeds a model its tokens along `dim` a few at a time, and its state from piece to piece."""

    def __init__(self, state: StateShapes, dim: str) -> None:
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


# For some outputs, the axis along which the pieces' results are joined. Others are the last's.
Joints = Mapping[str, int]


@dataclass(frozen=True, slots=True)
class InPieces:
    """`joints` raises unless pieces are known to give these outputs as the whole does."""

    cutter: Cutter
    lengths: Sequence[int]
    serve: Run
    joints: Callable[[list[str], Feeds], Joints]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        joints, state = self.joints(names, feeds), self.cutter.state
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

    def graphs(self) -> Iterable[Slot]:
        return ()  # Each piece finds its route when its turn comes, by the state that it is given.
