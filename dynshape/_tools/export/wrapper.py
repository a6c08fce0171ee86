"""A static core, with nodes around it that check, pad and slice."""

import math
from collections.abc import Mapping
from functools import reduce

import numpy as np
from onnx import GraphProto, ModelProto, helper

from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.passes import Analysis, Graph, Tensor, blank
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._sizes import Point, Size, at_bucket, at_least, dim, equal, product
from dynshape._tools.export.sizes import SizeGraph

_PADDABLE = {"float32", "float64", "int32", "int64", "uint8", "int8"}


def wrapped(
    graph: Graph, analysis: Analysis, core: ModelProto, bucket: Mapping[str, int]
) -> ModelProto:
    """A model with the original's inputs and outputs. It takes `core` apart."""
    (stage,) = analysis.statics
    outer, point = GraphProto(name=core.graph.name), Point(bucket)
    sizes = SizeGraph(outer, graph.names, bucket)
    checked = _guards(sizes, analysis, bucket) if analysis.signature.dims else ""
    inner: dict[str, str] = {}
    for name, x in stage.inputs.items():
        if isinstance(x, Tensor) and x.padded_axes:
            inner[name] = _padded(sizes, x, point, checked)
    for formula in stage.program.size_inputs:
        inner[formula.name] = _computed(sizes, formula, point)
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
            sizes.node("Slice", inner[name], starts, ends, output=name)
    outer.input.extend(value for value in graph.proto.input if value.name in stage.inputs)
    outer.output.extend(graph.proto.output)
    core.graph.CopyFrom(outer)
    return core


def _guards(sizes: SizeGraph, analysis: Analysis, bucket: Mapping[str, int]) -> str:
    """A zero that fails, in a node whose name says why, for a request that cannot run."""
    (stage,), agreeing = analysis.statics, []
    for each, axis, dim_name in analysis.signature.axes():
        place = f"{each.name}:{axis}"
        sizes.real[place] = sizes.node(
            "Gather", sizes.node("Shape", each.name), sizes.constant([axis])
        )
        sizes.real.setdefault(dim_name, sizes.real[place])
        agreeing.append(equal(dim(place), analysis.sizes[dim_name]))
    groups: dict[str, list[Size]] = {
        f"{name}_is_over_its_maximum_of_{size}": [at_least(size, dim(name))]
        for name, size in bucket.items()
    }
    groups["the_sizes_of_the_inputs_disagree"] = agreeing
    needs = [requirement.condition for requirement in stage.requirements]
    groups["the_model_cannot_be_padded_at_these_sizes"] = [*needs, *stage.bucket_conditions]
    zero = sizes.constant([0])
    for label, conditions in groups.items():
        values = [sizes.integer(each) for each in dict.fromkeys(conditions) if each != 1]
        if values:
            holds = reduce(lambda a, b: sizes.node("Mul", a, b), values)
            zero = sizes.node(
                "Gather", zero, sizes.node("Sub", sizes.integer(1), holds), label=label
            )
    return zero


def _padded(sizes: SizeGraph, x: Tensor, point: Point, checked: str) -> str:
    allocated = [point(at_bucket(size)) for size in x.shape]
    real = sizes.node("Shape", x.name)
    missing = sizes.node("Add", sizes.node("Sub", sizes.constant(allocated), real), checked)
    if x.dtype.name in _PADDABLE:
        value = sizes.node(
            "Pad", x.name, sizes.node("Concat", sizes.constant([0] * x.rank), missing, axis=0)
        )
    else:
        value = x.name
        for axis in x.padded_axes:
            here = sizes.constant(np.arange(x.rank) == axis, bool)
            shape = sizes.node("Where", here, missing, sizes.node("Shape", value))
            filler = sizes.node("Expand", sizes.constant(blank(x.dtype), x.dtype), shape)
            value = sizes.node("Concat", value, filler, axis=axis)
    # Only a constant shape shows a provider that everything from here on is static.
    return sizes.node("Reshape", value, sizes.constant(allocated), label="padded")


def _computed(sizes: SizeGraph, formula: SizeTensor, point: Point) -> str:
    shape, floats = [point(at_bucket(size)) for size in formula.shape], formula.dtype.kind == "f"
    if formula.along is None:
        value = sizes.vector(formula.elements, floats)
    else:
        length = product(shape)
        value = (sizes.double if floats else sizes.integer)(formula.along, math.prod(shape))
        value = sizes.node("Expand", value, sizes.vector([length]))
    value = sizes.cast(value, helper.np_dtype_to_tensor_dtype(formula.dtype))
    return sizes.node("Reshape", value, sizes.constant(shape), label="sizes")


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for node in all_nodes(graph.node):
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for output in (value for body in subgraphs(node) for value in body.output):
            output.name = names.get(output.name, output.name)
