"""Keeping what follows from sizes exact in an export, which has no size graph beside it.

Its one bucket bounds the real sizes. So the size graph can be run beforehand at each of them, and
the export looks its results up. Where that would take too much room, the steps stay in the graph
if they can only round, or if they can be kept on the CPU.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from dynshape._compile.ir.facts import BOOL, INT32, axes_of
from dynshape._compile.ir.program import Step, live
from dynshape._compile.ir.repairs import linear
from dynshape._compile.passes import Graph, Program, Static, Tensor
from dynshape._compile.passes.rounding import Leeway, on_sizes, spoilt
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._compile.planning.large_sizes import sparing
from dynshape._compile.planning.size_graph import at_risk, computing, given, read_by_cpu
from dynshape._compile.planning.specialize import size_model
from dynshape._compile.rules.qdq.writer import Writer
from dynshape._errors import UnsafePaddingError
from dynshape._plan.values import EXACT_IN_SINGLE, SizeTensor
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._runtime.compiling import reference
from dynshape._runtime.loading import loaded
from dynshape._sizes import (
    Call,
    Expr,
    Point,
    Scalar,
    Size,
    all_dims,
    at_bucket,
    dim,
    has_positions,
    of,
    padded_dims,
    polynomial,
    product,
)

_MOST_STORED, _MOST_COMPUTED = 1 << 23, 1 << 31  # Elements, for one table.
_MOST_RUNS = 1 << 16
_COST_OF_A_STEP = 2000  # In elements.


class _Variants(NamedTuple):
    """The different values that some size inputs take in a bucket."""

    examples: Sequence[Mapping[str, int]]  # Real sizes that give each.
    place: Size  # Counts through all real sizes.
    numbers: NDArray[Any]  # The variant at each place.


class _Table(NamedTuple):
    """A tensor at all real sizes. It often only shifts with them, so a row is stored just once."""

    variants: _Variants
    choices: NDArray[Any]  # For each variant, the numbers of the tensor's rows.
    rows: NDArray[Any]


def with_tables(case: AnalysedCase, bucket: Mapping[str, int]) -> AnalysedCase:
    """A case of one stage, for this bucket alone. Raises if a device could spoil its answer."""
    graph, (stage,) = case.graph, case.analysis.statics
    spared = sparing(graph, stage.program, bucket)
    if not (results := at_risk(graph, spared, bucket)) and spared is stage.program:
        return case
    stage = replace(stage, program=spared)
    tables = {y: table for y in results.values() if (table := _table(graph, stage, y, bucket))}
    program = _looking_up(graph, stage.program, tables, bucket)
    program = _kept_safe(graph, stage.program, program, {y.name for y in tables}, bucket)
    return replace(
        case,
        analysis=replace(case.analysis, stages=[replace(stage, program=program)]),
        stages=[replace(case.stages[0], size_inputs=program.size_inputs)],
    )


def _table(graph: Graph, stage: Static, y: Tensor, bucket: Mapping[str, int]) -> _Table | None:
    """None if it would be too large, or hold integers that a device may round."""
    program = _without_unread_sizes(computing(stage.program, {y.name: y}))
    point, made = Point(bucket), [step.facts[-1] for step in on_sizes(program)]
    counts = [point(at_bucket(product(x.shape))) for x in made if isinstance(x, Tensor)]
    work = sum(counts) + _COST_OF_A_STEP * len(made)
    *outer, width = [n for size in y.shape if (n := point(at_bucket(size))) > 1] or [1]
    height, variants = math.prod(outer), _variants(program, stage, bucket)
    most_runs = min(_MOST_RUNS, _MOST_COMPUTED // work, _MOST_STORED // height)
    if not variants or not 0 < len(variants.examples) <= most_runs:
        return None
    run = loaded(partial(reference, graph.model, size_model(graph, program, bucket)))
    numbers, choices, options = dict[bytes, int](), list[list[int]](), quietly()
    for sizes in variants.examples:
        feeds = {x.name: x.evaluate(Point(sizes, bucket)) for x in program.size_inputs}
        try:
            (result,) = run([y.name], feeds, options)
        except RUN_ERRORS:  # So does the model at these sizes, unless it takes another branch.
            result = np.zeros(height * width, y.dtype)
        rows = result.reshape(height, width).view(f"V{width * y.dtype.itemsize}").ravel().tolist()
        choices.append([numbers.setdefault(row, len(numbers)) for row in rows])
        if len(numbers) * width > _MOST_STORED:
            return None
    stored = np.frombuffer(b"".join(numbers), y.dtype).reshape(-1, width)
    is_wide = not y.is_float and np.abs(stored.astype(float)).max() > EXACT_IN_SINGLE
    return None if is_wide else _Table(variants, np.array(choices, INT32), stored)


def _variants(program: Program, stage: Static, bucket: Mapping[str, int]) -> _Variants | None:
    """Sizes that the export refuses count as the first variant."""
    formulas = [value for x in program.size_inputs for value in x.values]
    dims = sorted(padded_dims(formulas))
    counts = [bucket[name] + 1 for name in dims]
    if (total := math.prod(counts)) > _MOST_STORED:
        return None
    grid: dict[str, Any] = dict(zip(dims, map(np.ravel, np.indices(counts)), strict=True))
    point, is_served, kinds = Point(grid, bucket), np.ones(total, bool), np.zeros(total, np.int64)
    with np.errstate(all="ignore"):
        for condition in {each.condition for each in stage.requirements}:
            if all_dims([condition]) <= grid.keys():
                is_served &= point.scalar(condition) != 0
        for part in dict.fromkeys(part for each in formulas for part in _without_positions(each)):
            values = np.broadcast_to(point.scalar(part), total)
            bits = values.view(f"i{values.itemsize}") if values.dtype.kind == "f" else values
            _, own = np.unique(bits, return_inverse=True)  # Bits tell -0.0 from 0.0.
            _, kinds = np.unique(kinds * total + own, return_inverse=True)
    served, numbers = np.flatnonzero(is_served), np.zeros(total, INT32)
    _, first, numbers[served] = np.unique(kinds[served], return_index=True, return_inverse=True)
    examples = [
        {name: int(grid[name][at]) for name in dims} for at in served[first[: _MOST_RUNS + 1]]
    ]
    return _Variants(examples, linear(map(dim, dims), counts), numbers)


def _without_positions(value: Scalar) -> Iterator[Scalar]:
    """The largest parts of a formula that are the same at every position."""
    if not (isinstance(value, Expr) and has_positions(value)):
        yield value
        return
    placed = [atoms for atoms, _ in value.terms if any(has_positions(of(each)) for each in atoms)]
    yield polynomial({atoms: factor for atoms, factor in value.terms if atoms not in placed})
    for atom in (each for atoms in placed for each in atoms):
        if not has_positions(of(atom)):
            yield of(atom)
        elif isinstance(atom, Call):
            yield from (part for argument in atom.args for part in _without_positions(argument))


def _looking_up(
    graph: Graph, program: Program, tables: Mapping[Tensor, _Table], bucket: Mapping[str, int]
) -> Program:
    writer = Writer(program, graph.target, graph.opsets[""], Point(bucket))
    literals, places = list[TensorProto](), dict[Size, SizeTensor]()
    done: dict[tuple[str, tuple[int, ...], str, bytes], str] = {}

    def look_up(like: Step, table: NDArray[Any], index: str) -> str:
        if (key := (index, table.shape, table.dtype.name, table.tobytes())) not in done:
            literals.append(numpy_helper.from_array(table, name := writer.name("table")))
            done[key] = writer.add(like, "Gather", name, index)
        return done[key]

    for y, ((_, place, numbers), choices, rows) in tables.items():
        maker, is_flags = writer.makers[y.name], y.dtype == BOOL  # An NPU gathers no booleans.
        index = places.setdefault(place, SizeTensor(writer.name("sizes"), INT32, (1,), (place,)))
        found = look_up(maker, choices, look_up(maker, numbers, index.name))
        found = look_up(maker, rows.astype(INT32) if is_flags else rows, found)
        found = writer.add(maker, "Cast", found, to=TensorProto.BOOL) if is_flags else found
        writer.add(maker, "Reshape", found, writer.shape_of(y.name), result=y.name)
    rest = given(program, {y.name: y for y in tables})
    written = writer.program([*writer.steps, *rest.steps])
    sizes, literals = [*written.size_tensors, *places.values()], [*written.literals, *literals]
    facts = {x.name: Tensor(x.name, x.dtype, axes_of(x.shape)) for x in places.values()}
    written = replace(written, size_tensors=sizes, literals=literals, facts={**rest.facts, **facts})
    return _without_unread_sizes(written)


def _without_unread_sizes(program: Program) -> Program:
    read = [x for x in program.size_tensors if x.name in program.needed]
    return replace(program, size_tensors=read)


def _kept_safe(
    graph: Graph,
    original: Program,
    program: Program,
    tabled: Collection[str],
    bucket: Mapping[str, int],
) -> Program:
    """Deal with the steps of the `original` that `program` still has."""

    def left(leeway: Leeway, unrounded: Collection[str] = ()) -> dict[str, Step]:
        steps = spoilt(original, graph.weights, bucket, leeway, unrounded)
        made = {name: step for step in steps for name in step.outputs if name in program.needed}
        return {name: x for name, x in made.items() if name not in tabled or name in unrounded}

    at_fault = left(Leeway.HALVES if graph.target.saturates else Leeway.SINGLES)
    if graph.can_leave_to_cpu and {*at_fault.values()} <= {*program.steps}:  # In no subgraph.
        kept, _ = live(on_sizes(program), left(Leeway.HALVES, read_by_cpu(graph, original)))
        program = replace(program, off_device=program.off_device.union(kept))
        # An export for any provider may also meet one that takes steps of any shape.
        at_fault = left(Leeway.SINGLES) if graph.target.portable else {}
    if step := next(iter(at_fault.values()), None):
        raise UnsafePaddingError(
            f"In this bucket, {step.origin} computes from sizes what a device would round, and "
            "no table can hold its results. Choose smaller sizes, or build a bundle."
        )
    return program
