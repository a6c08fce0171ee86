"""Groups for a repaired softmax or mean, on an NPU whose only floats are halves.

These need scales that the model does not have. Each form is used only where its rounding stays
within one step of 8 bits, or, for a softmax in 16 bits, below that of the NPU's own kernel.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dynshape._compile.ir.facts import Tensor
from dynshape._compile.ir.program import Step
from dynshape._compile.rules.qdq.grids import UINT16, Grid, attribute
from dynshape._compile.rules.qdq.groups import Grouper
from dynshape._compile.rules.qdq.writer import Writer

_SOFTMAXES = ("Softmax",)
_MEANS = ("ReduceMean", "GlobalAveragePool", "AveragePool")
_MARGIN = 24  # 100,000 scores that lie this far below another weigh less than a step of 16 bits.
_COARSEST_SCORES = 2.0**-10
_MOST_TERMS = 512  # Half a step of 16 bits, times this, is one step of 8.


class RescalingGrouper(Grouper):
    def __init__(self, writer: Writer, steps: Sequence[Step], returned: Iterable[str]) -> None:
        super().__init__(writer, steps, returned)
        self._counts: dict[str, int] = {}  # Means over a bucket, with the number of their terms.

    def visit(self, step: Step) -> None:
        if step.op in _SOFTMAXES:
            # Scores of 8 bits were widened to make room for the padding, so the weights are too.
            scores, weights = self.writer.grids.get(step.inputs[0]), self.destination(step)
            if scores and scores.has_room and weights and weights.stored.itemsize == 1:
                self.emit(step, weights.in_16_bits(), force=True)
                return
        if not (self._hide_below_maximum(step) or self._mean(step)):
            super().visit(step)

    def grid_with(self, step: Step, grid: Grid, fill: float) -> Grid | None:
        """The grid for a fill.

        Scores get room below their lowest value, so padding has no weight.
        """
        if fill != -math.inf or not self._softmaxes_after(step):
            return super().grid_with(step, grid, fill)
        if grid.has_room:
            return grid
        wide = grid.in_16_bits(room_below=_MARGIN)
        return wide if grid.stored.itemsize == 1 or wide.scale <= _COARSEST_SCORES else None

    def _softmaxes_after(self, step: Step) -> list[Step]:
        found = self.hidden_from(step, _SOFTMAXES)
        return found if all(map(self.destination, found)) else []

    def _hide_below_maximum(self, step: Step) -> bool:
        """Subtract the maximum from scores that span too much for a wider grid. Returns if it did.

        They then end at 0, so the lowest number of the grid is far enough below every row.
        """
        writer = self.writer
        if step.op != "Where" or writer.number(step.inputs[2]) != -math.inf:
            return False
        (real, scores, _), softmaxes = step.inputs, self._softmaxes_after(step)
        grid = writer.grids.get(scores)
        if not grid or self.grid_with(step, grid, -math.inf) or len(softmaxes) != 1:
            return False
        if softmaxes[0].inputs[0] != step.outputs[0] or writer.opset < 13:
            return False
        axis = attribute(softmaxes[0], "axis", -1)
        lowest = writer.constant_on(step, -math.inf, grid, (1,))
        scores = writer.rounded(step, writer.add(step, "Where", real, scores, lowest), grid)
        maximum = writer.add_with_axes(step, "ReduceMax", scores, axis, since=18)
        below = replace(grid, zero=grid.ends[1])
        gaps = writer.add(step, "Sub", scores, writer.rounded(step, maximum, grid))
        gaps = writer.rounded(step, gaps, below)
        inputs = [real, gaps, writer.constant_on(step, -math.inf, below, (1,))]
        self.emit(replace(step, inputs=inputs), below)
        return True

    def _mean(self, step: Step) -> bool:
        """Quantise a mean of 8 bits in 16, with its division by the real share.

        Returns if it did.
        """
        writer = self.writer
        if step.origin.op not in _MEANS:
            return False
        if step.op == "Div" and (count := self._counts.get(step.inputs[0])):
            grid = writer.grids[step.inputs[0]]
            shares = Grid(1 / (65535 // count * count), 0, UINT16, grid.real)
            inputs = [step.inputs[0], writer.rounded(step, step.inputs[1], shares)]
            self.emit(replace(step, inputs=inputs), grid, force=True)
            return True
        reader, *others = self.readers.get(step.outputs[0]) or [None]
        if others or not reader or reader.op != "Div" or reader.origin != step.origin:
            return False
        terms, result = writer.grids.get(step.inputs[0]), self.destination(reader)
        if not (terms and result and terms.stored.itemsize == result.stored.itemsize == 1):
            return False
        x, *_, y = facts = [each for each in step.facts if isinstance(each, Tensor)]
        if step.op == "Conv" and (weight := facts[1].uniform):
            count = round(1 / weight)
            weights = Grid(weight / 64, 0, terms.stored, terms.real)
            rest = [writer.constant_on(step, weight, weights, facts[1].shape)]
        elif step.op in _MEANS:
            count, rest = writer.count(x.shape) // writer.count(y.shape), [*step.inputs[1:]]
        else:
            return False
        if count > _MOST_TERMS:
            return False
        inputs = [writer.rounded(step, step.inputs[0], terms.in_16_bits()), *rest]
        self.emit(replace(step, inputs=inputs), result.in_16_bits(), force=True)
        self._counts[step.outputs[0]] = count
        return True
