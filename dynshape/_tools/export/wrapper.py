"""The nodes around a static core: those that check and pad its inputs, and those that slice.

An export joins them to the core in one model. A bundle keeps them as two small models.
"""

import math
from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, ModelProto, helper

from dynshape._compile.ir.facts import FLOAT32, FLOAT64, INT64, is_float
from dynshape._compile.passes import Graph
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._plan import Case, Port, Stage
from dynshape._plan.values import LARGEST_INPUT, SizeTensor, blank
from dynshape._sizes import (
    Kind,
    Scalar,
    Size,
    Variable,
    at_least,
    dim,
    equal,
    is_padded,
    spell,
    substitute,
)
from dynshape._tools.export.sizes import SizeNodes, value_info

OLDEST_OPSET = 11  # Pad takes its widths as an input from here on.

PADDED, SIZES = "padded/", "dynshape/sizes"  # Both are a part of the format of bundles.
# The name of the node that fails a request whose run breaks a guard.
FOUND_NAN = "NaN_may_have_reached_the_padding_or_a_value_is_out_of_range"

# The guards that nodes can test. "runs" needs no node, since a run that fails is an error anyway.
_TESTED = ("finite", "numbers", "no_nan", "no_flag", "zero", "runs")
_PADDABLE = {"float32", "float64", "int32", "int64", "uint8", "int8"}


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
    sizes = SizeNodes(
        outer, graph.names, bucket, distrusts=graph.target.rounds_integers or graph.target.narrows
    )
    inner = _before(sizes, case)
    sizes.pair_shared_nodes()
    made = (value.name for value in core.graph.output if value.name not in stage.inputs)
    results = {name: sizes.name("padded_result") for name in made}
    is_quantized = any(node.op_type == "DequantizeLinear" for node in core.graph.node)
    for value in (value for value in core.graph.output if value.name in results):
        outer.value_info.add(name=results[value.name], type=value.type)
    _take_in(outer, core.graph, inner | results)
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
    case: Case, bucket: Mapping[str, int], vector_scalars: bool, size_graph: ModelProto | None
) -> tuple[ModelProto, dict[str, list[int]]]:
    """From a request to the core's inputs and `SIZES`, each with `PADDED` before its name.

    It also returns the largest shape of each input. Some providers take a scalar as a vector.
    The core's `size_graph` is taken apart, and becomes the end of this one.
    """
    (stage,), graph = case.stages, GraphProto(name="pad")
    sizes = SizeNodes(graph, stage.inputs, bucket)
    values = _before(sizes, case)
    for name, x in case.signature.inputs.items():
        graph.input.append(value_info(name, x.dtype, x.shape))
    ports = {**stage.inputs, **{x.name: Port(x.dtype, x.shape) for x in stage.size_inputs}}
    if size_graph:
        for y in size_graph.graph.output:
            kind = y.type.tensor_type
            dtype = np.dtype(helper.tensor_dtype_to_np_dtype(kind.elem_type))
            ports[y.name] = Port(dtype, tuple(each.dim_value for each in kind.shape.dim))
        _take_in(graph, size_graph.graph, values)
    shapes = {name: sizes.allocated(port.shape or ()) for name, port in ports.items()}
    for name, port in ports.items():
        value, shape = values.get(name, name), shapes[name]
        if vector_scalars and not shape:
            value = sizes.op("Reshape", value, sizes.constant(shape := [1]))
        sizes.op("Identity", value, output=PADDED + name)
        graph.output.append(value_info(PADDED + name, port.dtype, shape))
    if dims := case.signature.dims:
        sizes.op("Concat", *(sizes.real[name] for name in dims), axis=0, output=PADDED + SIZES)
        graph.output.append(value_info(PADDED + SIZES, INT64, [len(dims)]))
    model = size_graph or _model(graph)  # The nodes of the user's model need its own opsets.
    model.graph.CopyFrom(graph)
    return model, {name: shapes[name] for name in stage.inputs}


def slice_graph(case: Case, bucket: Mapping[str, int]) -> ModelProto:
    """From the core's outputs and `SIZES`, each with `PADDED` before its name, to the results."""
    (stage,), graph = case.stages, GraphProto(name="slice")
    sizes = SizeNodes(graph, stage.outputs, bucket)
    if dims := case.signature.dims:
        graph.input.append(value_info(PADDED + SIZES, INT64, [len(dims)]))
        sizes.real = {name: sizes.part(PADDED + SIZES, i, i + 1) for i, name in enumerate(dims)}
    flags = (name for guard in stage.guards if not guard.reads_inputs for name in guard.names)
    results = {**dict.fromkeys(flags, Port(FLOAT32)), **stage.outputs}
    # A provider may return a scalar as a vector, so these have no declared shape.
    graph.input.extend(value_info(PADDED + name, y.dtype, None) for name, y in results.items())
    values = {name: PADDED + name for name in results}
    for name, y in stage.outputs.items():
        if not y.shape:
            values[name] = sizes.op("Reshape", values[name], sizes.constant([]))
        shape = [size if isinstance(size, int) else spell(size) for size in y.shape or ()]
        graph.output.append(value_info(name, y.dtype, shape))
    _after(sizes, stage, values)
    return _model(graph)


def _before(sizes: SizeNodes, case: Case) -> dict[str, str]:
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
    refused = sizes.refused(tests)
    values = {name: _padded(sizes, name, stage.inputs[name], refused) for name in dynamic}
    return values | {each.name: _computed(sizes, each) for each in stage.size_inputs}


def _after(sizes: SizeNodes, stage: Stage, results: Mapping[str, str]) -> None:
    """Slice and check the core's `results`, and give them the names of the stage's outputs."""
    values = dict(results)
    for name, y in stage.outputs.items():
        if name in values and y.shape and any(map(is_padded, y.shape)):
            starts, ends = sizes.constant([0] * len(y.shape)), sizes.vector(y.shape)
            values[name] = sizes.op(
                "Slice", values[name], starts, sizes.of_length(ends, len(y.shape))
            )
    tests = _guarded(sizes, stage, values, on_inputs=False)
    refused = sizes.refused({FOUND_NAN: tests}) if tests else None
    for name in filter(values.__contains__, stage.outputs):
        if refused and stage.outputs[name].shape == ():  # A scalar has no size to add to.
            vector = sizes.op("Expand", values[name], sizes.op("Add", sizes.integer(1), refused))
            sizes.op("Reshape", vector, sizes.constant([]), output=name)
        elif refused:
            shape = sizes.op("Add", sizes.op("Shape", values[name]), refused)
            sizes.op("Reshape", values[name], shape, output=name)
        else:
            sizes.op("Identity", values[name], output=name)


def _guarded(
    sizes: SizeNodes, stage: Stage, values: Mapping[str, str], on_inputs: bool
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


def _padded(sizes: SizeNodes, name: str, x: Port, refused: str) -> str:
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


def _computed(sizes: SizeNodes, formula: SizeTensor) -> str:
    shape, floats = sizes.allocated(formula.shape), formula.dtype.kind == "f"
    if formula.along is None:
        value = sizes.vector(formula.elements, floats)
    else:
        value = sizes.along(formula.along, math.prod(shape), floats)
    value = sizes.cast(value, formula.dtype)
    if not shape:  # OpenVINO refuses a Reshape to a scalar: see `pair_shared_nodes` for the harm.
        return sizes.op("Gather", value, sizes.constant(0), label="sizes")
    return sizes.op("Reshape", value, sizes.constant(shape), label="sizes")


def _take_in(outer: GraphProto, graph: GraphProto, names: Mapping[str, str]) -> None:
    """Append the contents of `graph`, whose tensors get these new names."""
    for node in all_nodes(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for output in (value for body in subgraphs(node) for value in body.output):
            output.name = names.get(output.name, output.name)
    outer.node.extend(graph.node)
    outer.initializer.extend(graph.initializer)
    outer.sparse_initializer.extend(graph.sparse_initializer)


def _model(graph: GraphProto) -> ModelProto:
    """Its versions are old ones, which any onnxruntime on a device reads."""
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=7)
