"""The stages of an analysis as the plain data of a plan."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dynshape._compile.ir.measuring import rounded_inputs, wide_inputs
from dynshape._compile.ir.merging.layouts import Value
from dynshape._compile.passes import Analysis, Fact, Graph, Host, Program, Static, Tensor
from dynshape._compile.passes.merging import Merged
from dynshape._compile.passes.windows import NeedsStatistics, chain_of
from dynshape._compile.planning.combinations import Resolved, of_stage
from dynshape._config.target import Target
from dynshape._plan import Case, Dims, Guard, Port, Stage
from dynshape._plan.merging import MergedForm, MergedPort
from dynshape._plan.stage import InPlace, Kept
from dynshape._plan.tiles import overlap_along
from dynshape._plan.values import EXACT_IN_SINGLE, Requirement
from dynshape._plan.windows import Along, CannotTile, Chain, Independent, Whole
from dynshape._sizes import Point, Size, all_dims, at_bucket, product, spell, summands

_NOT_FINITE = (
    "NaN or infinity, from a request or from the model, may have reached the padding, or an offset "
    "or a count in the data lies outside what the static graph covers."
)
_SPECIAL_VALUES = (
    "A request holds NaN or infinity, or may give rise to one, and padding would change what a "
    "node makes of that."
)
_LEAST_TILE = 16  # Below this, the cost of a run outweighs its work.
_UNEQUAL_ROWS = (
    "The rows of a request have unequal lengths, so this model writes into the middle of its cache."
)
_CROSSED = "A NaN may have crossed from one segment of a row to another."


def stages_of(
    graph: Graph,
    analysis: Analysis,
    combinations: Sequence[Resolved],
    merged: Mapping[Static, Merged],
    variant: str = "",
) -> list[Stage]:
    """`variant` tells their keys from those of other stages that have the same analysis."""
    stages = []
    for number, stage in enumerate(analysis.stages):
        key = f"{graph.proto.name} {analysis.identity} {number}{variant}"
        inputs, outputs = ports_of(stage.inputs), ports_of(stage.outputs)
        if isinstance(stage, Host):
            sizes = [each for each in stage.sizes if all_dims(each.elements)]
            count, statistics = stage.node_count, stage.statistics
            stages.append(Stage(key, False, inputs, outputs, sizes, count, statistics=statistics))
            continue
        dims = tuple(name for name in analysis.free if name in stage.dims)
        alone = replace(analysis, stages=[stage])
        along = {
            name: _along(alone, name)
            for name, size in analysis.sizes.items()
            if len(analysis.stages) == 1 or not stage.dims.isdisjoint(all_dims([size]))
        }
        stages.append(
            Stage(
                key,
                True,
                inputs,
                outputs,
                stage.program.size_inputs,
                stage.node_count,
                dims,
                _distinct(stage),
                stage.bucket_conditions,
                of_stage(combinations, dims),
                _elements(stage),
                tuple(_guards(stage, stage.program, graph.target)),
                along,
                _in_place(stage, stage.kept) if stage.kept else None,
                _merged(f"{key} merged", merged[stage], graph.target) if stage in merged else None,
                stage.statistics,
            )
        )
    return stages


def with_smaller_tiles(case: Case) -> list[Stage]:
    """The stages of a case for tiles. One whose windows are narrow takes tiles of half a bucket.

    A request seldom ends where a tile does, and the last tile costs as much as any. With an overlap
    of 4, a request of 512 takes five tiles of 128, which is 640 positions. With tiles of 64 it
    takes nine, which is 576.
    """

    def gains(stage: Stage, name: str, half: int) -> bool:
        chain, sizes = stage.along.get(name), np.arange(half + 1, 2 * half + 2)
        if not isinstance(chain, Chain) or chain.dim != name or half < _LEAST_TILE:
            return False
        # A dim that fits its bucket is then tiled too, so that must work at each of those sizes.
        point = Point(dict[str, Any]({name: sizes}))
        for window in (link.window for link in chain.links if link.window):
            if all_dims([window.before, window.after]) or all_dims([window.provided]) - {name}:
                return False
            if not np.all(point.scalar(window.provided)):
                return False
        try:
            found = overlap_along(case.for_stage(stage), chain)
        except CannotTile:
            return False
        own = (r.condition for r in stage.requirements if all_dims([r.condition]) == {name})
        is_valid = not half % found.step and all(map(Point({name: half}), own))
        return is_valid and 0 < found.positions <= half // 8 and 4 * found.step <= half

    if any(stage.combinations for stage in case.stages):
        return list(case.stages)
    refused = {n for each in case.stages for n, way in each.along.items() if isinstance(way, Whole)}
    halves = {n: most.size // 2 for n, most in case.maxima.items() if n not in refused}
    return [
        replace(stage, tile_sizes={n: half for n, half in halves.items() if gains(stage, n, half)})
        for stage in case.stages
    ]


def ports_of(facts: Mapping[str, Fact]) -> dict[str, Port]:
    return {
        name: Port(x.dtype, tuple(x.shape)) if isinstance(x, Tensor) else Port()
        for name, x in facts.items()
    }


def _distinct(stage: Static) -> list[Requirement]:
    """A stage's requirements without repeats, since every layer of a model has the same ones."""
    return [*{(r.condition, r.real_only): r for r in reversed(stage.requirements)}.values()][::-1]


def _along(analysis: Analysis, name: str) -> Along:
    """How the one stage of this analysis can be cut along a dim, or the one that it follows."""
    (stage,) = analysis.statics
    if analysis.is_independent(name):
        return Independent(_axes(stage.inputs, name), _axes(stage.outputs, name))
    try:
        return chain_of(stage.repaired or stage.program, _tiled_dim(analysis, name))
    except CannotTile as fault:
        return Whole(
            str(fault), fault.node, isinstance(fault, NeedsStatistics) and not analysis.plain
        )


def _tiled_dim(analysis: Analysis, name: str) -> str:
    """The dim that tiles along `name` are cut along. Raises `CannotTile` if there is none."""
    if analysis.plain_leaks:
        raise CannotTile("runs outside the static graph", analysis.leaks[0].origin)
    if len(followed := all_dims([analysis.sizes[name]])) != 1:
        raise CannotTile(f"it is {spell(analysis.sizes[name])}")
    (dim,) = followed
    if not analysis.is_padded(dim):
        leaking = next((leak.origin for leak in analysis.leaks if dim in leak.dims), None)
        raise CannotTile("needs its real size" if leaking else "it is not padded", leaking)
    if analysis.statics[0].kept:
        raise CannotTile("its graph keeps state in place")
    return dim


def _axes(facts: Mapping[str, Fact], dim: str) -> dict[str, int]:
    return {
        name: axis
        for name, fact in facts.items()
        if isinstance(fact, Tensor)
        for axis, size in enumerate(fact.shape)
        if dim in all_dims([size])
    }


def _elements(stage: Static) -> list[tuple[Size, int]]:
    program = stage.program
    made = (program.tensors.get(name) for step in program.steps for name in step.outputs)
    shapes = Counter(x.shape for x in (*stage.inputs.values(), *made) if isinstance(x, Tensor))
    return [(at_bucket(product(shape)), count) for shape, count in shapes.items()]


def _guards(stage: Static, program: Program, target: Target) -> Iterator[Guard]:
    """The guards of a stage's graph. `program` is the stage's own, or its merged form."""
    if stage.kept and stage.kept.must_be_zero:
        # A 0 in a mask over the whole context shows before the run that the rows differ.
        fed = {name: x for name, x in stage.inputs.items() if name not in stage.kept.inputs}
        masks = tuple(name for name, x in fed.items() if _is_mask_of_context(x))
        yield Guard("nonzero", masks, _UNEQUAL_ROWS, "copied")
        yield Guard("zero", stage.kept.must_be_zero, _UNEQUAL_ROWS, "copied")
    numbers, finite = stage.screened
    if numbers:
        yield Guard("numbers", numbers, _SPECIAL_VALUES, "unpadded")
    if finite:
        yield Guard("finite", finite, _SPECIAL_VALUES, "unpadded")
    has_32_bits = target.rounds_integers or target.narrows
    if has_32_bits and (wide := wide_inputs(stage.program)):
        yield Guard("finite", wide, _NOT_FINITE, "unpadded")
    if has_32_bits and (rounded := rounded_inputs(stage.program)):
        yield Guard("finite", rounded, _NOT_FINITE, "unpadded", largest_integer=EXACT_IN_SINGLE)
    if program.nan_flag:
        yield Guard("no_flag", (program.nan_flag,), _NOT_FINITE, "unpadded")
    if stage.program.trusting:
        yield Guard("no_nan", tuple(stage.program.outputs), _NOT_FINITE, "unpadded")
    if stage.failure_flag:
        yield Guard("zero", (stage.failure_flag,), _NOT_FINITE, "unpadded")
        yield Guard("runs", (), _NOT_FINITE, "unpadded")


def _is_mask_of_context(x: Fact) -> bool:
    return isinstance(x, Tensor) and not x.is_float and any(map(summands, x.shape))


def _in_place(stage: Static, kept: Kept) -> InPlace:
    written = {update.new for update in kept.updates.values() if update.room is not None}
    program = stage.program
    memory = {name: program.inputs[name] for name in kept.inputs}
    returned = {name: y for name, y in program.outputs.items() if name not in written}
    return InPlace(kept, ports_of(memory), ports_of(returned))


def _merged(key: str, merged: Merged, target: Target) -> MergedForm:
    batching, analysis = merged.batching, merged.analysis
    (alone,) = analysis.statics
    crossed = (
        Guard("no_nan", (merged.nan_flag,), _CROSSED, "alone", "row") if merged.nan_flag else None
    )
    return MergedForm(
        key,
        batching.batch,
        tuple(sorted(batching.packed)),
        batching.rows,
        batching.segments,
        merged.packed_sizes,
        {name: _merged_port(value) for name, value in merged.inputs.items()},
        {name: _merged_port(value) for name, value in merged.outputs.items()},
        merged.size_inputs,
        Dims(analysis.signature, analysis.sizes, analysis.requirements),
        [*map(at_bucket, merged.conditions), *alone.bucket_conditions],
        [*_guards(alone, merged.program, target), *filter(None, [crossed])],
    )


def _merged_port(value: Value) -> MergedPort:
    layout = value.layout
    packed = {packed_axis.axis: packed_axis.size for packed_axis in layout.packed_axes}
    return MergedPort(
        value.tensor.dtype,
        tuple(value.tensor.shape),
        tuple(layout.shape),
        "run" if value.is_shared else "segment" if value.is_per_segment else "row",
        layout.rows.axis if layout.rows else None,
        tuple(packed.get(axis) for axis in range(value.rank)),
    )
