"""What onnxruntime makes of the user's model, learnt without loading its weights."""

from contextlib import suppress
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, helper

from dynshape._errors import ConfigError
from dynshape._model import Model
from dynshape._model.external import is_external
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes
from dynshape._runtime.compiling.weights import is_precompiled, linked
from dynshape._runtime.factory import Factory
from dynshape._runtime.ort import CPU, LOAD_ERRORS, native
from dynshape._signals import unless_signalled

_NORM_STARTS = ("LayerNormalization", "ReduceMean")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_NAMES_QUANTIZED_TYPE = 21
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
    except unless_signalled(*LOAD_ERRORS) as error:
        standard = all(each.domain in ("", "ai.onnx") for each in model.proto.opset_import)
        if factory.first.name != CPU and (isinstance(error, native.NotImplemented) or not standard):
            return None
    try:  # It may have been the missing weights, or a node that the optimiser removes.
        return factory.open_on_cpu(*linked(model, model.proto), enable_profiling=False)
    except unless_signalled(*LOAD_ERRORS) as error:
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
    """A copy with unnamed dims, so that free-dimension overrides do not apply to it."""
    proto = copy_of(proto)
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for dim in value.type.tensor_type.shape.dim:
            if not dim.HasField("dim_value"):
                dim.Clear()
    return proto


def _weightless(proto: ModelProto) -> ModelProto:
    """A copy in which the large weights are inputs, after the model's own."""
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


def has_custom_operators(model: ModelProto) -> bool:
    built_in = ("ai.onnx.ml", "ai.onnx.preview", "ai.onnx.training", "com.microsoft", "com.ms.")
    local = {function.domain for function in model.functions}
    if all(each.domain in ("", "ai.onnx") for each in model.opset_import):
        return False
    nodes = [*model.graph.node, *(node for each in model.functions for node in each.node)]
    domains = {node.domain for node in all_nodes(nodes)} - {"", "ai.onnx"} - local
    return any(not domain.startswith(built_in) for domain in domains)


def harmful_optimizers(model: ModelProto) -> list[str]:
    """The optimisers to disable on the CPU, so that a bucket behaves as the dynamic model does.

    onnxruntime fuses a residual Add into a layer norm only where it can see that both sides have
    one shape, which it often cannot in a dynamic graph. The fused kernel is slower, and rounds
    differently in the last bit. A quantiser after it turns that bit into a whole step.

    It also copies a quantiser across a Reshape or a Transpose, such as those of a repair. From
    opset 21 the copy names its type, and the graph fails to load once int8 has become uint8.
    """
    has_norms = any(node.op_type in _NORM_STARTS for node in model.graph.node)
    harmful = {
        "SkipLayerNormFusion": has_norms and not _dynamic_graph_fuses(model),
        "QDQPropagationTransformer": _copies_would_name_int8(model),
    }
    return [name for name, is_harmful in harmful.items() if is_harmful]


def _copies_would_name_int8(model: ModelProto) -> bool:
    opsets = (each.version for each in model.opset_import if each.domain in ("", "ai.onnx"))
    if max(opsets, default=0) < _NAMES_QUANTIZED_TYPE:
        return False
    signed = {t.name for t in model.graph.initializer if t.data_type == TensorProto.INT8}
    quantizers = (node for node in model.graph.node if node.op_type in _QUANTIZERS)
    return any(signed.intersection(node.input[2:]) for node in quantizers)


def _dynamic_graph_fuses(model: ModelProto) -> bool:
    with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        model = onnx.shape_inference.infer_shapes(model)
    shapes = {
        value.name: [dim.dim_value or dim.dim_param for dim in value.type.tensor_type.shape.dim]
        for value in (*model.graph.input, *model.graph.value_info)
    }
    normalized = {node.input[0] for node in model.graph.node if node.op_type in _NORM_STARTS}
    for node in model.graph.node:
        if node.op_type == "Add" and node.output[0] in normalized:
            a, b = (shapes.get(name) for name in node.input)
            # ONNX invents names for the sizes that it cannot infer. onnxruntime does not.
            if a and a == b and not any(str(dim).startswith("unk__") for dim in a):
                return True
    return False
