"""The nodes around a static core: those that check and pad its inputs, and those that slice.

An export joins them to the core in one model. A bundle keeps them as two small models.
"""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper

from dynshape._compile.ir.facts import INT64, DType
from dynshape._compile.ir.lowering import Lowering
from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.passes import Analysis, Graph, Tensor, blank
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._sizes import (
    Atom,
    Call,
    Expr,
    Kind,
    Point,
    Scalar,
    Size,
    Variable,
    at_bucket,
    at_least,
    dim,
    equal,
    has_positions,
    of,
)

OLDEST_OPSET = 11  # Pad takes its widths as an input from here on.

_PADDABLE = {"float32", "float64", "int32", "int64", "uint8", "int8"}


class SizeGraph(Lowering[str]):
    """Adds nodes to `graph` that compute sizes from the real sizes of the dims and a bucket."""

    def __init__(
        self,
        graph: GraphProto,
        taken: Collection[str],
        bucket: Mapping[str, int],
        off_the_npu: bool = False,
    ) -> None:
        self.graph, self.bucket = graph, bucket
        self.real: dict[str, str] = {}  # The value that holds each dim's real size.
        self._taken, self._off_the_npu = taken, off_the_npu
        self._unknown_one = ""
        self._numbers = itertools.count()
        self._length = 0  # Of the axis whose positions the present formula uses.
        self._done: dict[tuple[Atom, int], str] = {}

    def name(self, base: str) -> str:
        while (name := f"dynshape/{base}_{next(self._numbers)}") in self._taken:
            pass
        return name

    def op(self, op: str, *inputs: str, label: str = "", output: str = "", **others: Any) -> str:
        name = self.name(label or op)
        self.graph.node.append(helper.make_node(op, inputs, [output or name], name, **others))
        return output or name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = self.name("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def cast(self, value: str, dtype: DType) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def is_given(self, size: Scalar) -> bool:
        return not isinstance(size, Expr)

    def given(self, size: Scalar, dtype: DType) -> str:
        return self.constant([size], dtype)

    def atom(self, atom: Atom) -> str:
        if (key := (atom, self._length * has_positions(of(atom)))) not in self._done:
            if isinstance(atom, Call):
                self._done[key] = self.call(atom)
            else:
                assert isinstance(atom, Variable)
                self._done[key] = self._variable(atom)
        return self._done[key]

    def _variable(self, variable: Variable) -> str:
        if variable.kind is Kind.POSITION:
            return self.part(self.constant(np.arange(self._length)), 0, self._length)
        if variable.kind is Kind.BUCKET:
            return self.given(self.bucket[variable.name], INT64)
        return self.real[variable.name]

    def part(self, vector: str, start: int, end: int) -> str:
        """Some elements of a vector. The first vector that is given must be an input's shape.

        An NPU takes any node whose shapes are static, and may divide integers in half precision.
        To keep these nodes off it, the step is a 1 that is known only at run time, which leaves
        the shape of all that follows unknown.
        """
        bounds = [self.constant([start]), self.constant([end])]
        if self._off_the_npu:
            if not self._unknown_one:
                size = self.op("Gather", vector, bounds[0])
                self._unknown_one = self.cast(self.op("Less", self.integer(-1), size), INT64)
            bounds += [self.constant([0]), self._unknown_one]
        return self.op("Slice", vector, *bounds)

    def vector(self, sizes: Sequence[Scalar], floats: bool = False) -> str:
        parts = [*map(self.double if floats else self.integer, sizes)]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def along(self, formula: Scalar, length: int, floats: bool) -> str:
        self._length = length
        return self.op("Expand", self.vector([formula], floats), self.constant([length]))

    def allocated(self, shape: Sequence[Size]) -> list[int]:
        return [Point(self.bucket)(at_bucket(size)) for size in shape]


def wrapped(
    graph: Graph, analysis: Analysis, core: ModelProto, bucket: Mapping[str, int]
) -> ModelProto:
    """A model with the original's inputs and outputs. It takes `core` apart."""
    (stage,) = analysis.statics
    outer = GraphProto(name=core.graph.name)
    sizes = SizeGraph(outer, graph.names, bucket, off_the_npu=graph.target.rounds_integers)
    refused = _guards(sizes, analysis)
    dynamic = {each.name for each, _, _ in analysis.signature.axes()}
    inner: dict[str, str] = {}
    for name, x in stage.inputs.items():
        if isinstance(x, Tensor) and name in dynamic:
            inner[name] = _padded(sizes, x, refused)
    for formula in stage.program.size_inputs:
        inner[formula.name] = _computed(sizes, formula)
    results = {
        n: x for n, x in stage.outputs.items() if isinstance(x, Tensor) and n not in stage.inputs
    }
    inner |= {name: sizes.name("padded_result") for name, x in results.items() if x.padded_axes}
    _rename(core.graph, inner)
    outer.node.extend(core.graph.node)
    outer.initializer.extend(core.graph.initializer)
    outer.sparse_initializer.extend(core.graph.sparse_initializer)
    for name, x in results.items():
        if x.padded_axes:
            starts, ends = sizes.constant([0] * x.rank), sizes.vector(x.shape)
            sizes.op("Slice", inner[name], starts, ends, output=name)
    outer.input.extend(value for value in graph.proto.input if value.name in stage.inputs)
    outer.output.extend(graph.proto.output)
    core.graph.CopyFrom(outer)
    return core


def _guards(sizes: SizeGraph, analysis: Analysis) -> str:
    """Measure the dims. Returns a value that is 0 if the request can run, and otherwise 1.

    On the CPU such a request fails here already, in a Gather whose name says why. OpenVINO and
    QNN let a Gather out of range pass, so `_padded` makes it fail again.
    """
    (stage,), agreeing = analysis.statics, []
    for each, axis, dim_name in analysis.signature.axes():
        place = f"{each.name}:{axis}"
        sizes.real[place] = sizes.part(sizes.op("Shape", each.name), axis, axis + 1)
        sizes.real.setdefault(dim_name, sizes.real[place])
        agreeing.append(equal(dim(place), analysis.sizes[dim_name]))
    groups: dict[str, list[Size]] = {
        f"{name}_is_over_its_maximum_of_{size}": [at_least(size, dim(name))]
        for name, size in sizes.bucket.items()
    }
    groups["the_sizes_of_the_inputs_disagree"] = agreeing
    needs = [requirement.condition for requirement in stage.requirements]
    groups["the_model_cannot_be_padded_at_these_sizes"] = [*needs, *stage.bucket_conditions]
    one = all_hold = sizes.integer(1)
    for label, conditions in groups.items():
        if values := [sizes.integer(each) for each in dict.fromkeys(conditions) if each != 1]:
            holds = reduce(partial(sizes.op, "Mul"), values)
            checked = sizes.op("Gather", all_hold, sizes.op("Sub", one, holds), label=label)
            all_hold = sizes.op("Mul", checked, holds)
    return sizes.op("Sub", one, all_hold)


def _padded(sizes: SizeGraph, x: Tensor, refused: str) -> str:
    """`x` at its bucket's shape. A request that is `refused` is made too large for that shape.

    No width is negative, so nothing is ever cropped, and no provider can let the Reshape pass.
    """
    allocated = sizes.constant(sizes.allocated(x.shape))
    real = sizes.part(sizes.op("Shape", x.name), 0, x.rank)
    gap = sizes.op("Sub", sizes.part(allocated, 0, x.rank), real)
    missing = sizes.op("Add", sizes.op("Abs", gap), refused)
    if x.dtype.name in _PADDABLE:
        widths = sizes.op("Concat", sizes.constant([0] * x.rank), missing, axis=0)
        value = sizes.op("Pad", x.name, widths)
    else:
        value = x.name
        for axis in x.padded_axes or [0]:
            here = sizes.constant(np.arange(x.rank) == axis, bool)
            shape = sizes.op("Where", here, missing, sizes.op("Shape", value))
            filler = sizes.op("Expand", sizes.constant(blank(x.dtype), x.dtype), shape)
            value = sizes.op("Concat", value, filler, axis=axis)
    # The constant shape also shows a provider that everything from here on is static.
    return sizes.op("Reshape", value, allocated, label="the_request_must_fit_the_bucket")


def _computed(sizes: SizeGraph, formula: SizeTensor) -> str:
    shape, floats = sizes.allocated(formula.shape), formula.dtype.kind == "f"
    if formula.along is None:
        value = sizes.vector(formula.elements, floats)
    else:
        value = sizes.along(formula.along, math.prod(shape), floats)
    value = sizes.cast(value, formula.dtype)
    return sizes.op("Reshape", value, sizes.constant(shape), label="sizes")


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in all_nodes(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for output in (value for body in subgraphs(node) for value in body.output):
            output.name = names.get(output.name, output.name)
