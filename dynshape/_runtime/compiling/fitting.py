"""Last changes to a static graph, for the flags of a `ProviderSpec`. None changes an answer."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np
from onnx import GraphProto, ModelProto, helper, numpy_helper, shape_inference
from onnx.checker import ValidationError

from dynshape._config.settings import provider_variable
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, rename, subgraphs
from dynshape._runtime.providers.choice import Provider
from dynshape._runtime.providers.spec import given
from dynshape._runtime.runner import SCALAR_OUTPUTS


def fitted(model: ModelProto, provider: Provider) -> ModelProto:
    spec = provider.spec
    if spec.vector_scalars:
        model = _without_scalar_inputs(model)
    if spec.widens_scalars:
        model = _with_scalar_outputs_listed(model)
    if spec.refuses_echoes:
        model = _without_echoes(model)
    if spec.miscounts_inputs:
        model = _with_inputs_in_step(model)
    if any(map(provider_variable, spec.cache_variables)):
        model = _with_unique_names(model, provider)
    return model


def _without_scalar_inputs(model: ModelProto) -> ModelProto:
    """Each input of rank 0 comes as a vector of one element, and is reshaped."""
    graph = (model := copy_of(model)).graph
    others = {each.name for each in graph.output} | {each.name for each in graph.initializer}
    for value in graph.input:
        tensor, name = value.type.tensor_type, value.name
        if tensor.HasField("shape") and not tensor.shape.dim and name not in others:
            scalar, no_axes = f"{name}~scalar", f"{name}~no axes"
            rename(graph, {name: scalar})
            value.name = name
            tensor.shape.dim.add(dim_value=1)
            graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), no_axes))
            graph.node.insert(0, helper.make_node("Reshape", [name, no_axes], [scalar], scalar))
    return model


def _with_scalar_outputs_listed(model: ModelProto) -> ModelProto:
    """List the scalar outputs in the metadata. To a session they look like unknown ranks."""
    types = {value.name: value.type.tensor_type for value in model.graph.output}
    if not all(tensor.HasField("shape") for tensor in types.values()):
        with suppress(shape_inference.InferenceError, ValidationError):
            inferred = shape_inference.infer_shapes(model).graph.output
            types = {value.name: value.type.tensor_type for value in inferred}
    if scalars := [n for n, each in types.items() if each.HasField("shape") and not each.shape.dim]:
        (model := copy_of(model)).metadata_props.add(key=SCALAR_OUTPUTS, value=json.dumps(scalars))
    return model


def _without_echoes(model: ModelProto) -> ModelProto:
    """Leaves out the outputs that are inputs, unless there is no other. `Runner` copies those."""
    inputs = {value.name for value in model.graph.input}
    made = [y for y in model.graph.output if y.name not in inputs]
    if 0 < len(made) < len(model.graph.output):
        (model := copy_of(model)).graph.ClearField("output")
        model.graph.output.extend(made)
    return model


def _with_inputs_in_step(model: ModelProto) -> ModelProto:
    """Moves the inputs that no node reads to the end.

    onnxruntime drops a branch that is never taken, and an input that only such a branch reads would
    become unread. So that input is also made an output.
    """
    graph = (model := copy_of(model)).graph
    read = {name for node in all_nodes(graph.node) for name in node.input}
    sure = set(_always_read(graph, {tensor.name for tensor in graph.initializer}))
    graph.input.sort(key=lambda value: value.name not in read)
    for value in [each for each in graph.input if each.name in read][:-1]:
        if value.name not in sure:
            kept = f"{value.name}~kept"
            graph.node.append(helper.make_node("Identity", [value.name], [kept], kept))
            graph.output.append(helper.make_value_info(kept, value.type))
    return model


def _always_read(graph: GraphProto, constants: Collection[str]) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        if not (node.op_type == "If" and node.input[0] in constants):
            for body in subgraphs(node):
                yield from _always_read(body, constants)


def _with_unique_names(model: ModelProto, provider: Provider) -> ModelProto:
    """Put the graph's hash into the names of its inner tensors.

    An environment variable can make a provider put all graphs into one cache, where it tells them
    apart by those names. Two fine-tunes of a model would then share compiled code.
    """
    graph = (model := copy_of(model)).graph
    inner = {tensor.name for tensor in graph.initializer}
    tables = (given(provider.settings, name) for name in provider.spec.calibration)
    if not any(tables):  # A calibration table finds the nodes' results by their names.
        inner.update(name for node in graph.node for name in node.output if name)
    inner -= {value.name for value in (*graph.input, *graph.output)}
    rename(graph, {name: f"{name}~{graph.name}" for name in inner})
    return model
