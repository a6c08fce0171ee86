"""The nodes around a static core: those that check and pad its inputs, and those that slice.

An export joins them to the core in one model. A bundle keeps them as two small models.
"""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from dynshape._compile.ir.arithmetic import whole
from dynshape._compile.ir.facts import FLOAT32, FLOAT64, INT64, DType, is_float
from dynshape._compile.ir.lowering import Lowering
from dynshape._compile.passes import Graph
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._plan import Case, Port, Stage
from dynshape._plan.values import LARGEST_INPUT, SizeTensor, blank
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
    is_padded,
    minimum,
    of,
    spell,
    substitute,
)

OLDEST_OPSET = 11  # Pad takes its widths as an input from here on.

PADDED, SIZES = "padded/", "dynshape/sizes"  # Both are a part of the format of bundles.
# The name of the node that fails a request whose run breaks a guard.
FOUND_NAN = "NaN_may_have_reached_the_padding_or_a_value_is_out_of_range"

# The guards that nodes can test. "runs" needs no node, since a run that fails is an error anyway.
_TESTED = ("finite", "numbers", "no_nan", "no_flag", "zero", "runs")
_LARGEST_TABLE, _LARGE_FACTOR = 2**18, 2**20
_PADDABLE = {"float32", "float64", "int32", "int64", "uint8", "int8"}


class SizeGraph(Lowering[str]):
    """Adds nodes to `graph` that compute sizes from the real sizes of the dims and a bucket.

    It `distrusts` a provider that might take these nodes, and compute them in fewer bits.
    """

    def __init__(
        self,
        graph: GraphProto,
        taken: Collection[str],
        bucket: Mapping[str, int],
        distrusts: bool = False,
    ) -> None:
        self.graph, self.bucket = graph, bucket
        self.real: dict[str, str] = {}  # The value that holds each dim's real size.
        self._taken, self._distrusts = taken, distrusts
        self._unknown_one = ""
        self._constants: dict[bytes, str] = {}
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
        tensor = numpy_helper.from_array(np.array(values, dtype))
        if (key := tensor.SerializeToString()) not in self._constants:
            tensor.name = self._constants[key] = self.name("constant")
            self.graph.initializer.append(tensor)
        return self._constants[key]

    def cast(self, value: str, dtype: DType) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def is_given(self, size: Scalar) -> bool:
        return not isinstance(size, Expr)

    def given(self, size: Scalar, dtype: DType) -> str:
        return self.constant([size], dtype)

    def atom(self, atom: Atom) -> str:
        if (key := (atom, self._length * has_positions(of(atom)))) not in self._done:
            if isinstance(atom, Call):
                self._done[key] = self._looked_up(of(atom)) or self.call(atom)
            else:
                assert isinstance(atom, Variable)
                self._done[key] = self._variable(atom)
        return self._done[key]

    def integer(self, size: Scalar) -> str:
        if found := self._looked_up(size):
            return found
        value = super().integer(size)
        if self._distrusts and isinstance(size, Expr) and _has_large_factor(size):
            return self.op("Add", value, self._refuse_32_bits())
        return value

    def _refuse_32_bits(self) -> str:
        """A 0, made by nodes that fail on a provider whose integers cannot hold 2**32."""
        root = self.op("Mul", self._unknown_one, self.given(2**16, INT64))
        again = self.op("Div", self.op("Mul", root, root), root)
        is_wide = self.cast(self.op("Equal", again, root), INT64)
        return _refused(self, {"a_size_needs_64_bits_which_the_provider_lacks": [is_wide]})

    def _looked_up(self, size: Scalar) -> str | None:
        """A provider may have only 32 bits, so a formula that needs more is read from a table."""
        if not (self._distrusts and isinstance(size, Expr) and _needs_64_bits(size)):
            return None
        names = sorted({each.name for each in size.variables if each.kind is Kind.REAL})
        counts = [self.bucket.get(name, _LARGEST_TABLE) + 1 for name in names]
        length = self._length if has_positions(size) else 1
        if math.prod(counts) * length > _LARGEST_TABLE:
            return None
        grid = [each.ravel() for each in np.indices(counts)]
        if has_positions(size):
            rows = zip(*(each.tolist() for each in grid), strict=True) if names else [()]
            points = (Point(dict(zip(names, row, strict=True)), self.bucket) for row in rows)
            table = np.stack([point.along(size, length) for point in points])
        else:
            values = Point(dict(zip(names, grid, strict=True)), self.bucket).scalar(size)
            table = np.broadcast_to(values, math.prod(counts))[:, None]
        if whole(size) == size and np.abs(table).max() >= 2**31:
            return None
        index: Size = 0
        for name, count in zip(names, counts, strict=True):
            index = index * count + minimum(dim(name), count - 1)
        dtype = INT64 if whole(size) == size else FLOAT64
        row = self.op("Gather", self.constant(table, dtype), self.integer(index))
        return self.part(self.op("Reshape", row, self.constant([length])), 0, length)

    def pair_shared_nodes(self) -> None:
        """Pass each vector that several nodes read through two copies, if some nodes use doubles.

        OpenVINO leaves those to the CPU, and moves a lone node between them to a later part of the
        graph. If that node has other readers, the parts then form a cycle.
        """
        nodes, double = [*self.graph.node], helper.make_attribute("to", TensorProto.DOUBLE)
        if not (self._distrusts and any(double in node.attribute for node in nodes)):
            return
        readers = Counter(name for node in nodes for name in {*node.input})
        self.graph.ClearField("node")
        for node in nodes:
            self.graph.node.append(node)
            if readers[name := node.output[0]] > 1 and node.op_type != "SequenceAt":
                self.graph.node[-1].output[0] = own = self.name("shared")
                self.op("Concat", self.op("Concat", own, axis=0), axis=0, output=name)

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
        if self._distrusts:
            if not self._unknown_one:
                size = self.op("Gather", vector, bounds[0])
                self._unknown_one = self.cast(self.op("Less", self.integer(-1), size), INT64)
            bounds += [self.constant([0]), self._unknown_one]
        return self.op("Slice", vector, *bounds)

    def shapeless(self, value: str) -> str:
        """The elements of `value` in an unknown shape. QNN leaves what reads them to the CPU."""
        if not self._unknown_one:
            return value
        return self.op("Reshape", value, self.op("Mul", self._unknown_one, self.integer(-1)))

    def of_length(self, vector: str, length: int) -> str:
        """Undo `part`. OpenVINO must know the length of a vector that gives a tensor its shape."""
        return self.op("Reshape", vector, self.constant([length])) if self._distrusts else vector

    def vector(self, sizes: Sequence[Scalar], floats: bool = False) -> str:
        parts = [*map(self.double if floats else self.integer, sizes)]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def along(self, formula: Scalar, length: int, floats: bool) -> str:
        self._length = length
        value = self.vector([formula], floats)
        return (
            value if has_positions(formula) else self.op("Expand", value, self.constant([length]))
        )

    def allocated(self, shape: Sequence[Size]) -> list[int]:
        return [Point(self.bucket)(at_bucket(size)) for size in shape]


def _has_large_factor(size: Expr) -> bool:
    return any(atoms and abs(factor) >= _LARGE_FACTOR for atoms, factor in size.terms)


def _needs_64_bits(size: Expr) -> bool:
    """Whether a formula has a fraction, or a number whose products may overflow 32 bits."""
    calls = [atom for atoms, _ in size.terms for atom in atoms if isinstance(atom, Call)]
    return _has_large_factor(size) or any(
        whole(of(each)) != of(each)
        or any(isinstance(x, Expr) and _needs_64_bits(x) for x in each.args)
        for each in calls
    )


def can_be_wrapped(case: Case) -> bool:
    """Whether nodes alone can do all that the executor does for a request that fits a bucket."""
    stage = case.stages[0]
    ports = (*stage.inputs.values(), *stage.outputs.values())
    return (
        len(case.stages) == len(case.statics) == 1
        and not stage.in_place
        and all(port.shape is not None for port in ports)
        and all(guard.test in _TESTED for guard in stage.guards)
    )


def wrapped(graph: Graph, case: Case, core: ModelProto, bucket: Mapping[str, int]) -> ModelProto:
    """A model with the original's inputs and outputs. It takes `core` apart."""
    (stage,), outer = case.stages, GraphProto(name=core.graph.name)
    sizes = SizeGraph(
        outer, graph.names, bucket, distrusts=graph.target.rounds_integers or graph.target.narrows
    )
    inner = _before(sizes, case)
    sizes.pair_shared_nodes()
    made = (value.name for value in core.graph.output if value.name not in stage.inputs)
    results = {name: sizes.name("padded_result") for name in made}
    is_quantized = any(node.op_type == "DequantizeLinear" for node in core.graph.node)
    for value in (value for value in core.graph.output if value.name in results):
        outer.value_info.add(name=results[value.name], type=value.type)
    _rename(core.graph, inner | results)
    outer.node.extend(core.graph.node)
    outer.initializer.extend(core.graph.initializer)
    outer.sparse_initializer.extend(core.graph.sparse_initializer)
    for name, y in stage.outputs.items():
        if is_quantized and name in results and any(map(is_padded, y.shape or ())):
            # onnxruntime would copy a quantiser past the Slice, and then get its int8 type wrong.
            one = sizes.op("Less", sizes.integer(-1), next(iter(sizes.real.values())))
            results[name] = sizes.op(
                "Expand", results[name], sizes.of_length(sizes.cast(one, INT64), 1)
            )
    _after(sizes, stage, results)
    outer.input.extend(value for value in graph.proto.input if value.name in stage.inputs)
    outer.output.extend(graph.proto.output)
    core.graph.CopyFrom(outer)
    return core


def pad_graph(
    case: Case, bucket: Mapping[str, int], vector_scalars: bool
) -> tuple[ModelProto, dict[str, list[int]]]:
    """From a request to the core's inputs and `SIZES`, each with `PADDED` before its name.

    It also returns the largest shape of each input. Some providers take a scalar as a vector.
    """
    (stage,), graph = case.stages, GraphProto(name="pad")
    sizes = SizeGraph(graph, stage.inputs, bucket)
    values = _before(sizes, case)
    for name, x in case.signature.inputs.items():
        graph.input.append(_value_info(name, x.dtype, x.shape))
    ports = {**stage.inputs, **{x.name: Port(x.dtype, x.shape) for x in stage.size_inputs}}
    shapes = {name: sizes.allocated(port.shape or ()) for name, port in ports.items()}
    for name, port in ports.items():
        value, shape = values.get(name, name), shapes[name]
        if vector_scalars and not shape:
            value = sizes.op("Reshape", value, sizes.constant(shape := [1]))
        sizes.op("Identity", value, output=PADDED + name)
        graph.output.append(_value_info(PADDED + name, port.dtype, shape))
    if dims := case.signature.dims:
        sizes.op("Concat", *(sizes.real[name] for name in dims), axis=0, output=PADDED + SIZES)
        graph.output.append(_value_info(PADDED + SIZES, INT64, [len(dims)]))
    return _model(graph), {name: shapes[name] for name in stage.inputs}


def slice_graph(case: Case, bucket: Mapping[str, int]) -> ModelProto:
    """From the core's outputs and `SIZES`, each with `PADDED` before its name, to the results."""
    (stage,), graph = case.stages, GraphProto(name="slice")
    sizes = SizeGraph(graph, stage.outputs, bucket)
    if dims := case.signature.dims:
        graph.input.append(_value_info(PADDED + SIZES, INT64, [len(dims)]))
        sizes.real = {name: sizes.part(PADDED + SIZES, i, i + 1) for i, name in enumerate(dims)}
    flags = (name for guard in stage.guards if not guard.reads_inputs for name in guard.names)
    results = {**dict.fromkeys(flags, Port(FLOAT32)), **stage.outputs}
    # A provider may return a scalar as a vector, so these have no declared shape.
    graph.input.extend(_value_info(PADDED + name, y.dtype, None) for name, y in results.items())
    values = {name: PADDED + name for name in results}
    for name, y in stage.outputs.items():
        if not y.shape:
            values[name] = sizes.op("Reshape", values[name], sizes.constant([]))
        shape = [size if isinstance(size, int) else spell(size) for size in y.shape or ()]
        graph.output.append(_value_info(name, y.dtype, shape))
    _after(sizes, stage, values)
    return _model(graph)


def _before(sizes: SizeGraph, case: Case) -> dict[str, str]:
    """Check and pad a request. Returns the value of each input of the core that is not as given."""
    (stage,), agreeing = case.stages, []
    for each, axis, name in case.signature.axes():
        place = f"{each.name}:{axis}"
        sizes.real[place] = sizes.part(sizes.op("Shape", each.name), axis, axis + 1)
        sizes.real.setdefault(name, sizes.real[place])
        agreeing.append(equal(dim(place), case.sizes[name]))
    groups: dict[str, list[Size]] = {
        f"{name}_is_over_its_maximum_of_{size}": [at_least(size, dim(name))]
        for name, size in sizes.bucket.items()
    }
    groups["the_sizes_of_the_inputs_disagree"] = agreeing
    needs = [requirement.condition for requirement in case.requirements]
    groups["the_model_cannot_be_padded_at_these_sizes"] = [*needs, *stage.bucket_conditions]
    allocated = {Variable(name, Kind.BUCKET): size for name, size in sizes.bucket.items()}

    def in_bucket(condition: Size) -> Scalar:
        simpler: Scalar = substitute(condition, allocated)
        return simpler

    tests = {
        label: [
            sizes.integer(each) for each in dict.fromkeys(map(in_bucket, conditions)) if each != 1
        ]
        for label, conditions in groups.items()
    }
    dynamic = dict.fromkeys(each.name for each, _, _ in case.signature.axes())
    guarded = {name for each in stage.guards if each.reads_inputs for name in each.names}
    given = {
        name: sizes.shapeless(name) if name in guarded and name not in dynamic else name
        for name in stage.inputs
    }
    unfit = _guarded(sizes, stage, given, on_inputs=True)
    tests["an_input_holds_NaN_or_infinity_or_too_large_a_number"] = unfit
    refused = _refused(sizes, tests)
    values = {name: _padded(sizes, name, stage.inputs[name], refused) for name in dynamic}
    return values | {each.name: _computed(sizes, each) for each in stage.size_inputs}


def _after(sizes: SizeGraph, stage: Stage, results: Mapping[str, str]) -> None:
    """Slice and check the core's `results`, and give them the names of the stage's outputs."""
    values = dict(results)
    for name, y in stage.outputs.items():
        if name in values and y.shape and any(map(is_padded, y.shape)):
            starts, ends = sizes.constant([0] * len(y.shape)), sizes.vector(y.shape)
            values[name] = sizes.op(
                "Slice", values[name], starts, sizes.of_length(ends, len(y.shape))
            )
    tests = _guarded(sizes, stage, values, on_inputs=False)
    refused = _refused(sizes, {FOUND_NAN: tests}) if tests else None
    for name in filter(values.__contains__, stage.outputs):
        if refused:
            shape = sizes.op("Add", sizes.op("Shape", values[name]), refused)
            sizes.op("Reshape", values[name], shape, output=name)
        else:
            sizes.op("Identity", values[name], output=name)


def _guarded(
    sizes: SizeGraph, stage: Stage, values: Mapping[str, str], on_inputs: bool
) -> list[str]:
    """For each tensor that a guard of the stage tests, 1 if it passes and otherwise 0."""
    ports, passing = {**stage.outputs, **stage.inputs}, []
    for guard in (each for each in stage.guards if each.reads_inputs == on_inputs):
        for name in filter(values.__contains__, guard.names):
            dtype = ports.get(name, Port(FLOAT32)).dtype
            if dtype is not None and (is_float(dtype) or guard.test == "finite"):
                if guard.test == "finite":
                    limit = LARGEST_INPUT if is_float(dtype) else guard.largest_integer
                    most = sizes.given(limit, FLOAT32)
                    magnitudes = sizes.op("Abs", sizes.cast(values[name], FLOAT32))
                    fails = sizes.op("Not", sizes.op("Less", magnitudes, most))
                elif guard.test == "zero":
                    fails = values[name]
                else:
                    x = values[name] if dtype == FLOAT64 else sizes.cast(values[name], FLOAT32)
                    fails = sizes.op("IsNaN", x)
                count = sizes.op("ReduceSum", sizes.cast(fails, FLOAT32), keepdims=0)
                passing.append(sizes.cast(sizes.op("Less", count, sizes.given(1, FLOAT32)), INT64))
    return passing


def _refused(sizes: SizeGraph, tests: Mapping[str, Sequence[str]]) -> str:
    """A value that is 0 if all the tests give 1, and otherwise 1.

    A request that breaks a test fails here already, in a SequenceAt that has its label. Providers
    leave sequences to the CPU, and that is needed: OpenVINO and QNN let a Gather out of range pass,
    and on one thread OpenVINO hides the failure of any node. In case one ever takes these nodes,
    the caller must make the request fail again.
    """
    one = checked = all_hold = sizes.integer(1)
    for label, values in tests.items():
        if values:
            holds = reduce(partial(sizes.op, "Mul"), values)
            index = sizes.op("Reshape", sizes.op("Sub", one, holds), sizes.constant([]))
            sequence = sizes.op("SequenceConstruct", checked)
            checked = sizes.op("SequenceAt", sequence, index, label=label)
            sizes.graph.value_info.append(_value_info(checked, INT64, [1]))
            all_hold = sizes.op("Mul", all_hold, holds)
    return sizes.of_length(sizes.op("Sub", checked, all_hold), 1)


def _padded(sizes: SizeGraph, name: str, x: Port, refused: str) -> str:
    """An input at its bucket's shape. A request that is `refused` is made too large for that shape.

    No width is negative, so nothing is ever cropped, and no provider can let the Reshape pass.
    """
    assert x.shape and x.dtype is not None
    allocated, rank = sizes.constant(sizes.allocated(x.shape)), len(x.shape)
    real = sizes.part(sizes.op("Shape", name), 0, rank)
    gap = sizes.op("Sub", sizes.part(allocated, 0, rank), real)
    missing = sizes.op("Add", sizes.op("Abs", gap), refused)
    if x.dtype.name in _PADDABLE:
        widths = sizes.op("Concat", sizes.constant([0] * rank), missing, axis=0)
        value = sizes.op("Pad", name, sizes.of_length(widths, 2 * rank))
    else:
        value = name
        for axis in [axis for axis, size in enumerate(x.shape) if is_padded(size)] or [0]:
            here = sizes.constant(np.arange(rank) == axis, bool)
            shape = sizes.op("Where", here, missing, sizes.op("Shape", value))
            filler = sizes.op(
                "Expand", sizes.constant(blank(x.dtype), x.dtype), sizes.of_length(shape, rank)
            )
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


def _value_info(
    name: str, dtype: DType | None, shape: Sequence[int | str] | None
) -> ValueInfoProto:
    assert dtype is not None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def _model(graph: GraphProto) -> ModelProto:
    """Its versions are old ones, which any onnxruntime on a device reads."""
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
