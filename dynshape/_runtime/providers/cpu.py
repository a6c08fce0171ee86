"""The CPU provider, and rewrites that a static graph would newly allow there, to its harm.

onnxruntime fuses a residual Add into a layer norm only where it can see that both sides have one
shape, which it often cannot in a dynamic graph. The fused CPU kernel is slower, and rounds
differently in the last bit. A quantiser after it turns that bit into a whole step.

It also copies a quantiser across a Reshape or a Transpose, such as those of a repair. From opset 21
the copy names its type, and the graph fails to load once int8 has been turned into uint8.
"""

from contextlib import suppress

import onnx
from onnx import ModelProto, TensorProto

from dynshape._config.target import Target
from dynshape._runtime.ort import CPU
from dynshape._runtime.providers.spec import Form, ProviderSpec

SPECS = (
    ProviderSpec(
        CPU,
        form=Form.OPTIMIZED,
        compiles_for_host=True,
        runs_in_place=True,
        target=Target(scatters_in_place=True, attends_as_cpu=True),
    ),
    ProviderSpec("AzureExecutionProvider", takes_nodes=False),  # Plain wheels list it first.
)
_NORM_STARTS = ("LayerNormalization", "ReduceMean")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_NAMES_QUANTIZED_TYPE = 21


def harmful_optimizers(model: ModelProto) -> list[str]:
    """Those to disable, so that a bucket loads and computes as the dynamic model does."""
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
