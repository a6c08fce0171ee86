"""What onnxruntime makes of the user's model, learnt without loading its weights."""

from typing import Any

from onnx import ModelProto, helper

from dynshape._errors import ConfigError
from dynshape._model import Model
from dynshape._model.external import is_external
from dynshape._model.model import copy_of
from dynshape._runtime.factory import Factory
from dynshape._runtime.ort import CPU, LOAD_ERRORS, native
from dynshape._runtime.weights import is_precompiled, linked

_LIGHT = {
    "graph_optimization_level": native.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "intra_op_num_threads": 1,
    "enable_profiling": False,
    "log_severity_level": 4,
}


def inspected(model: Model, factory: Factory) -> Any | None:
    """A CPU session of the model that is only there to be asked. Raises if onnxruntime refuses it.

    None if only the user's provider can tell, as for operators that it alone has.
    """
    if is_precompiled(model.proto):
        return None
    try:
        return factory.open_on_cpu(_weightless(model.proto).SerializeToString(), {}, **_LIGHT)
    except LOAD_ERRORS as error:
        standard = all(each.domain in ("", "ai.onnx") for each in model.proto.opset_import)
        if factory.first.name != CPU and (isinstance(error, native.NotImplemented) or not standard):
            return None
    try:  # It may have been the missing weights, or a node that the optimiser removes.
        return factory.open_on_cpu(*linked(model, model.proto), enable_profiling=False)
    except LOAD_ERRORS as error:
        raise ConfigError(f"onnxruntime refuses to load this model: {error}") from error


def overridden_axes(proto: ModelProto, session: Any) -> dict[str, int]:
    """The sizes that free-dimension overrides give, by `input:axis`. Options cannot list them."""
    theirs = {each.name: each.shape for each in session.get_inputs()}
    return {
        f"{value.name}:{axis}": size
        for value in proto.graph.input
        for axis, (dim, size) in enumerate(
            zip(value.type.tensor_type.shape.dim, theirs.get(value.name, ()), strict=False)
        )
        if isinstance(size, int) and size != dim.dim_value
    }


def with_free_dims(proto: ModelProto) -> ModelProto:
    """Its dims have no names for the overrides in the user's options to find."""
    proto = copy_of(proto)
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value"):
                dim.Clear()
    return proto


def _weightless(proto: ModelProto) -> ModelProto:
    """The large weights become inputs, after the model's own."""
    proto = copy_of(proto)
    graph, declared = proto.graph, {value.name for value in proto.graph.input}
    for index in reversed(range(len(graph.initializer))):
        if is_external(stub := graph.initializer[index]):
            if stub.name not in declared:
                graph.input.append(
                    helper.make_tensor_value_info(stub.name, stub.data_type, stub.dims)
                )
            del graph.initializer[index]
    return proto
