"""Groups for the steps that move or select elements. None of this changes a result.

Such a step can be quantised in two cases. If its inputs lie on one grid, so does its result, and a
quantiser after it loses nothing. If its result only goes on to a quantiser, that may as well come
earlier.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from dynshape._compile.ir.facts import Tensor
from dynshape._compile.ir.program import Body, Step
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.qdq.detours import detoured
from dynshape._compile.rules.qdq.grids import Grid
from dynshape._compile.rules.qdq.writer import Writer

# onnxruntime itself copies a model's quantiser across these, so they do not end a group.
_TRANSPARENT = ("Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_DATA_SLOTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys((*_TRANSPARENT, "Expand", "Flatten", "Identity", "Split", "Tile"), (0,)),
    **dict.fromkeys(("Gather", "GatherElements", "GatherND", "DepthToSpace", "SpaceToDepth"), (0,)),
    **dict.fromkeys(("Pad", "ScatterElements"), (0, 2)),
    "Where": (1, 2),
}
_RESCALING = ("Concat", "Pad", "Where")  # On QNN, the others copy integers whatever their scales.
_EXTREMES = ("GlobalMaxPool", "ReduceMax", "ReduceMin")
_WITH_SUBGRAPHS = ("If", "Loop", "Scan")
# To these operators, the end of a grid is as good as the infinity that their repair puts in the
# padding.
_IGNORING = {-math.inf: ("GlobalMaxPool", "MaxPool", "ReduceMax"), math.inf: ("ReduceMin",)}
# To these too, if a tie goes to the first position, as it does on QNN.
_IGNORING_TIES = {-math.inf: ("ArgMax",), math.inf: ("ArgMin",)}


def data_slots(step: Step) -> list[int]:
    """The inputs whose elements the step returns, if it does nothing else."""
    if step.domain or step.attributes.keys() & {"reduction", "value"}:
        return []
    slots = _DATA_SLOTS.get(step.op, ())
    return [i for i, name in enumerate(step.inputs) if name and (i in slots or step.op == "Concat")]


class Grouper:
    """Mends the groups of one graph or subgraph."""

    def __init__(self, writer: Writer, steps: Sequence[Step], returned: Iterable[str]) -> None:
        self.writer = writer
        self._steps = steps = detoured(writer, steps)
        # None stands for the caller of the graph, or for a subgraph.
        self.readers: dict[str, list[Step | None]] = defaultdict(list)
        for name in returned:
            self.readers[name].append(None)
        for step in steps:
            for name in {*step.reads()}:
                self.readers[name].append(step if name in step.inputs else None)
        self.bound_for: dict[str, Grid] = {}  # Each tensor that only reaches quantisers of a grid.
        self._unrounded: dict[str, str] = {}
        for step in reversed(steps):
            for name in filter(None, step.outputs):
                grids = {self._asked_by(reader, step, name) for reader in self.readers[name]}
                if len(grids) == 1 and (grid := grids.pop()):
                    self.bound_for[name] = grid

    def mended(self) -> list[Step]:
        with self.writer.collecting() as steps:
            for step in self._steps:
                self.visit(step)
        return steps

    def visit(self, step: Step) -> None:
        writer = self.writer
        if Trait.DEQUANTIZES in step.traits:
            writer.dequantized.add(step.outputs[0])
            if grid := writer.grid_of(step):
                writer.grids[step.outputs[0]] = grid
            self.emit(step)
        elif data_slots(step):
            self._move(step)
        elif step.op == "ReduceSum" and not writer.rescales:
            # OpenVINO overlooks the zero point of a dequantiser that comes right before a sum.
            self.emit(replace(step, inputs=[self._unrounded.get(n, n) for n in step.inputs]))
        elif self._is_float_extreme(step) and not writer.rescales:
            # OpenVINO rounds it to whole numbers if it joins it with a quantiser after it.
            extreme = writer.name(step.outputs[0])
            self.emit(replace(step, outputs=[extreme]))
            writer.add(step, "Max", extreme, extreme, result=step.outputs[0])
        else:
            bodies = {k: self._body(v) for k, v in step.attributes.items() if isinstance(v, Body)}
            step = replace(step, attributes={**step.attributes, **bodies})
            is_group = not writer.dequantized.isdisjoint(step.inputs)
            self.emit(step, self.destination(step) if is_group else None)

    def emit(self, step: Step, grid: Grid | None = None, force: bool = False) -> None:
        """Keep a step, and put its results on `grid`, unless the model's quantisers do that."""
        names = [n for n in step.outputs if n and grid and (force or self._lacks_pair(step, n))]
        self._unrounded |= {name: self.writer.name(name) for name in names}
        outputs = [self._unrounded.get(name, name) for name in step.outputs]
        self.writer.steps.append(replace(step, outputs=outputs))
        for name in names:
            assert grid
            self.writer.rounded(step, self._unrounded[name], grid, result=name)

    def destination(self, step: Step) -> Grid | None:
        """The grid that all results of a step are bound for."""
        grids = {self.bound_for.get(name) for name in step.outputs if self.readers.get(name)}
        return grids.pop() if len(grids) == 1 else None

    def hidden_from(self, step: Step, operators: Sequence[str]) -> list[Step]:
        """The steps that read an infinity which a repair set, if all are of these operators.

        Their own nodes asked for that fill, so each has a real element that outweighs it.
        """
        found: list[Step] = []
        for reader in (each for name in step.outputs for each in self.readers.get(name, ())):
            if not reader or not {step.origin.op, reader.origin.op} <= {*operators}:
                return []
            if reader.op in operators and not any(reader.outputs[1:]):  # Indices would show a tie.
                found.append(reader)
            elif further := data_slots(reader) and self.hidden_from(reader, operators):
                found += further
            else:
                return []
        return found

    def grid_with(self, step: Step, grid: Grid, fill: float) -> Grid | None:
        """The grid for the result of a step that mixes `fill` into a tensor on `grid`."""
        ties = _IGNORING_TIES.get(fill, ()) if self.writer.rescales else ()
        is_ignored = self.hidden_from(step, _IGNORING.get(fill, ()) + ties)
        return grid if is_ignored or (math.isfinite(fill) and grid.nearest(fill) == fill) else None

    def _is_float_extreme(self, step: Step) -> bool:
        """Whether a step takes a maximum or a minimum of floats that no dequantiser made."""
        x = step.facts[0] if step.op in _EXTREMES and step.facts else None
        return isinstance(x, Tensor) and x.is_float and x.name not in self.writer.dequantized

    def _move(self, step: Step) -> None:
        writer, slots = self.writer, data_slots(step)
        sources = {i: writer.grids[step.inputs[i]] for i in slots if step.inputs[i] in writer.grids}
        numbers = {i: writer.number(step.inputs[i]) for i in slots if i not in sources}
        fills = {i: each for i, each in numbers.items() if each is not None}
        grid = self._grid_of_move(step, {*sources.values()}, fills.values())
        if len(fills) < len(numbers):
            grid = None
        if grid and step.op in _TRANSPARENT and {*sources.values()} == {grid}:
            writer.grids.update(dict.fromkeys(step.outputs, grid))
        is_repaired = step.repair or step.op != step.origin.op
        if not grid or not (is_repaired or self._is_inner(step, step.outputs[0])):
            self.emit(step)
            return
        inputs = list(step.inputs)
        for slot, source in sources.items():
            if source.stored != grid.stored:  # A group has one type.
                inputs[slot] = writer.rounded(step, inputs[slot], grid)
            elif source != grid and writer.target.integer_groups and step.op not in _RESCALING:
                # onnxruntime would join two pairs of quantisers that had no operator between them.
                copy = writer.add(step, "Max", inputs[slot], inputs[slot])
                inputs[slot] = writer.rounded(step, copy, grid)
        for slot, fill in fills.items():
            shape = writer.shape(inputs[slot])
            if step.op == "Pad":  # Providers want its fill as a plain constant.
                inputs[slot] = writer.constant(grid.nearest(fill), grid.real, shape)
            else:
                inputs[slot] = writer.constant_on(step, fill, grid, shape)
        self.emit(replace(step, inputs=inputs), grid)

    def _grid_of_move(self, step: Step, sources: set[Grid], fills: Iterable[float]) -> Grid | None:
        if sources and (destination := self.destination(step)):
            return destination
        grid = sources.pop() if len(sources) == 1 else None
        for fill in fills:
            grid = grid and self.grid_with(step, grid, fill)
        return grid

    def _asked_by(self, reader: Step | None, maker: Step, name: str) -> Grid | None:
        if not reader:
            return None
        slots = {slot for slot, each in enumerate(reader.inputs) if each == name}
        if Trait.QUANTIZES in reader.traits:
            return self.writer.grid_of(reader) if slots == {0} else None
        may_cross = self._is_inner(maker, name) or reader.origin.op in _TRANSPARENT
        return self.destination(reader) if may_cross and slots <= {*data_slots(reader)} else None

    def _is_inner(self, maker: Step, name: str) -> bool:
        """Whether a tensor is not the model's own. Rounding one that is could change a fusion."""
        is_inlined = maker.origin.op in _WITH_SUBGRAPHS and not maker.repair
        return name not in self.writer.in_model and not is_inlined

    def _lacks_pair(self, maker: Step, name: str) -> bool:
        readers = self.readers.get(name, [])
        if all(reader and Trait.QUANTIZES in reader.traits for reader in readers):
            return False
        # A model's Reshape may have become a Gather, across which nothing copies a quantiser.
        is_replaced = [s for s in (maker, *readers) if s and s.op != s.origin.op]
        return self._is_inner(maker, name) or any(s.origin.op in _TRANSPARENT for s in is_replaced)

    def _body(self, body: Body) -> Body:
        inner = type(self)(self.writer, body.steps, (y.name for y in body.outputs))
        inner._unrounded |= self._unrounded
        return replace(body, steps=inner.mended())
