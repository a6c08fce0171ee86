"""Keeping what follows from sizes exact in an export, which has no size graph beside it.

Its one bucket bounds the real sizes. So the size graph can be run beforehand at each of them, and
the export looks its results up. Where that would take too much room, the steps stay in the graph
if they can only round, or if they can be kept on the CPU.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, numpy_helper

from dynshape._compile.ir.facts import BOOL, INT32, axes_of, span_of
from dynshape._compile.ir.program import live
from dynshape._compile.passes import Graph, Program, Tensor
from dynshape._compile.passes.rounding import Leeway, on_sizes, spoilt
from dynshape._compile.planning.cases import AnalysedCase
from dynshape._compile.planning.size_graph import at_risk, computing, given, read_by_cpu
from dynshape._compile.planning.specialize import size_model
from dynshape._compile.rules.qdq.writer import Writer
from dynshape._errors import UnsafePaddingError
from dynshape._plan.values import EXACT_IN_SINGLE, Requirement, SizeTensor
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._runtime.compiling import reference
from dynshape._runtime.loading import loaded
from dynshape._signals import ignoring
from dynshape._sizes import Point, Size, all_dims, at_bucket, dim, padded_dims

_MOST_RUNS, _MOST_COMPUTED = 1 << 17, 1 << 28  # For one table. The second counts elements.
_MOST_STORED = 1 << 23  # Elements in one table.


class _Table(NamedTuple):
    """A tensor at all real sizes. It often only shifts with them, so a row is stored just once."""

    rows: NDArray[Any]
    choices: NDArray[Any]  # For each set of sizes, the numbers of the tensor's rows.
    place: Size  # Where a request's sizes are among those.


def with_tables(case: AnalysedCase, bucket: Mapping[str, int]) -> AnalysedCase:
    """A case of one stage, for this bucket alone. Raises if a device could spoil its answer."""
    graph, (stage,) = case.graph, case.analysis.statics
    if not (results := at_risk(graph, stage.program, bucket)):
        return case
    tables = {
        name: table
        for name, y in results.items()
        if (table := _table(graph, stage.program, y, bucket, stage.requirements))
    }
    program = _kept_safe(graph, _looking_up(graph, stage.program, tables, bucket), bucket)
    return replace(
        case,
        analysis=replace(case.analysis, stages=[replace(stage, program=program)]),
        stages=[replace(case.stages[0], size_inputs=program.size_inputs)],
    )


def _table(
    graph: Graph,
    whole: Program,
    y: Tensor,
    bucket: Mapping[str, int],
    requirements: Sequence[Requirement],
) -> _Table | None:
    """None if it would be too large, or hold integers that a device may round."""
    program = computing(whole, {y.name: y})
    program = replace(program, size_tensors=_read_by(program))
    dims = sorted(padded_dims(value for x in program.size_inputs for value in x.values))
    counts = [bucket[name] + 1 for name in dims]
    *outer, width = [Point(bucket)(at_bucket(size)) for size in y.shape] or [1]
    runs, height = math.prod(counts), math.prod(outer)
    if runs > _MOST_RUNS or runs * height * width > _MOST_COMPUTED or runs * height > _MOST_STORED:
        return None
    numbers: dict[bytes, int] = {}
    choices = np.zeros((runs, height), INT32)
    for run, result in _at_each_size(graph, program, bucket, dims, requirements):
        rows = result.reshape(height, width).view(f"V{width * y.dtype.itemsize}").ravel().tolist()
        choices[run] = [numbers.setdefault(row, len(numbers)) for row in rows]
        if len(numbers) * width + choices.size > _MOST_STORED:
            return None
    stored = np.frombuffer(b"".join(numbers), y.dtype).reshape(-1, width)
    if not stored.size or (not y.is_float and np.abs(stored.astype(float)).max() > EXACT_IN_SINGLE):
        return None
    place: Size = 0
    for name, count in zip(dims, counts, strict=True):
        place = place * count + dim(name)
    return _Table(stored, choices, place)


def _at_each_size(
    graph: Graph,
    program: Program,
    bucket: Mapping[str, int],
    dims: Sequence[str],
    requirements: Sequence[Requirement],
) -> Iterator[tuple[int, NDArray[Any]]]:
    """The one result of a size graph. Sizes that the export or the model refuses are left out."""
    run = loaded(partial(reference, graph.model, size_model(graph, program, bucket)))
    conditions = {each.condition for each in requirements if all_dims([each.condition]) <= {*dims}}
    names, options = [*program.outputs], quietly()
    for number, sizes in enumerate(itertools.product(*(range(bucket[n] + 1) for n in dims))):
        point = Point(dict(zip(dims, sizes, strict=True)), bucket)
        with ignoring(*RUN_ERRORS):
            if all(map(point, conditions)):
                feeds = {x.name: x.evaluate(point) for x in program.size_inputs}
                yield number, run(names, feeds, options)[0]


def _looking_up(
    graph: Graph, program: Program, tables: Mapping[str, _Table], bucket: Mapping[str, int]
) -> Program:
    writer, literals = Writer(program, graph.target, graph.opsets[""], Point(bucket)), []
    facts, places = dict[str, Tensor](), dict[Size, SizeTensor]()

    def stored(array: NDArray[Any]) -> str:
        literals.append(numpy_helper.from_array(array, name := writer.name("table")))
        facts[name] = Tensor(name, array.dtype, axes_of(array.shape), span=span_of(array))
        return name

    for name, (rows, choices, place) in tables.items():
        y, maker = program.tensors[name], writer.makers[name]
        assert isinstance(y, Tensor)
        index = places.setdefault(place, SizeTensor(writer.name("sizes"), INT32, (1,), (place,)))
        numbers = rows.astype(INT32) if y.dtype == BOOL else rows  # An NPU gathers no booleans.
        chosen = writer.add(maker, "Gather", stored(choices), index.name)
        found = writer.add(maker, "Gather", stored(numbers), chosen)
        if y.dtype == BOOL:
            found = writer.add(maker, "Cast", found, to=TensorProto.BOOL)
        writer.add(maker, "Reshape", found, writer.shape_of(name), result=name)
        facts[name] = y.but(span=span_of(rows))
    rest = given(program, {name: facts[name] for name in tables})
    written = writer.program([*writer.steps, *rest.steps])
    written = replace(written, size_tensors=[*written.size_tensors, *places.values()])
    return replace(
        written,
        size_tensors=_read_by(written),
        literals=[*written.literals, *literals],
        facts={**program.facts, **facts},
    )


def _read_by(program: Program) -> list[SizeTensor]:
    return [x for x in program.size_tensors if x.name in program.needed]


def _kept_safe(graph: Graph, program: Program, bucket: Mapping[str, int]) -> Program:
    """Deal with the steps that got no table."""
    target, find = graph.target, partial(spoilt, program, graph.weights, bucket)
    left = find(Leeway.HALVES if target.saturates else Leeway.SINGLES)
    if graph.can_leave_to_cpu and {*left} <= {*program.steps}:
        kept = find(Leeway.HALVES, read_by_cpu(graph, program))
        leading, _ = live(on_sizes(program), (name for step in kept for name in step.outputs))
        program = replace(program, off_device=frozenset(leading))
        # An export for any provider may also meet one that takes steps of any shape.
        left = find(Leeway.SINGLES) if target.portable else []
    if left:
        raise UnsafePaddingError(
            f"In this bucket, {left[0].origin} computes from sizes what a device would round, and "
            "a table of its results would be too large. Choose smaller sizes, or build a bundle."
        )
    return program
