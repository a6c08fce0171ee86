"""Qualcomm's QNN. The plugin gets defaults, so that its name alone is enough."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import (
    DIGITS,
    FolderOption,
    Form,
    ProviderOptions,
    ProviderSpec,
    names,
)

# As the manual of the plugin lists them for the NPU.
_OPERATORS = names(
    """Abs Add And ArgMax ArgMin Asin Atan Attention AveragePool BatchNormalization Bernoulli Cast
    CastLike Ceil Clip Concat Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear
    Div Einsum Elu Equal Exp Expand Flatten Floor FusedMatMul GRU Gather GatherElements
    GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GridSample
    GroupNormalization HardSigmoid HardSwish Identity If InstanceNormalization Inverse IsNaN
    LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization
    LpPool MatMul MatMulNBits Max MaxPool MaxRoiPool Mean Min Mod Mul Neg NonMaxSuppression
    NonZero Not OneHot Or PRelu Pad Pow QLinearConv QLinearMatMul QuantizeLinear QuickGelu
    RMSNormalization RandomNormalLike RandomUniformLike Range Reciprocal ReduceL2
    ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Relu Reshape Resize
    RoiAlign RotaryEmbedding Round STFT ScatterElements ScatterND Selu Shape Sigmoid Sign
    SimplifiedLayerNormalization Sin Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze
    Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where Xor"""
)
# Without an NPU to ask, the compiler assumes a small one, on which real models run out of memory.
_EMULATED = {"htp_arch": "73", "soc_model": "60"}


def _complete(settings: ProviderOptions, devices: list[Any]) -> ProviderOptions:
    defaults = {}
    if "backend_path" not in settings and settings.get("backend_type", "htp") == "htp":
        settings = {key: value for key, value in settings.items() if key != "backend_type"}
        plugin = Path(devices[0].ep_metadata["library_path"])
        library = "QnnHtp.dll" if plugin.suffix == ".dll" else "libQnnHtp.so"
        defaults["backend_path"] = str(plugin.with_name(library))
    if devices[0].device.type.name != "NPU" and not settings.keys() & _EMULATED.keys():
        defaults |= _EMULATED
    return defaults | settings


_BUILT_IN = ProviderSpec(
    "QNNExecutionProvider",
    "onnxruntime-qnn",
    booleans=DIGITS,
    links=True,
    form=Form.CONTEXT,
    target=Target(
        # It mixes the rows of a GroupNormalization of rank 3, and compiles few of the others.
        operators=_OPERATORS - {"GroupNormalization"},
        static_operators=_OPERATORS,
        is_npu=True,
        integer_groups=True,
        saturates=True,
        mispads=True,
        misreads=True,
        misscales=True,
        turns_outputs=False,
        rounds_integers=True,
        lacks_fused=True,
        lacks_lengths=True,
    ),
    own_dump=FolderOption("json_qnn_graph_dir", "dump_json_qnn_graph"),
    own_logs=(
        FolderOption("dump_qnn_ep_input_graph_dir", "dump_qnn_ep_input_graph"),
        FolderOption("dump_qnn_ir_dlc_dir", "dump_qnn_ir_dlc"),
        FolderOption("framework_op_trace_dir", "enable_framework_op_trace"),
        FolderOption("profiling_file_path", is_file=True),
    ),
    offloads_quantizers=True,
    run_time=names(
        """enable_htp_shared_memory_allocator htp_performance_mode profiling_file_path
        qnn_context_priority rpc_control_latency"""
    ),
    defaults={
        "backend_type": "htp",
        "device_id": "0",
        "enable_htp_spill_fill_buffer": "0",
        "htp_bf16_enable": "0",
        "htp_graph_finalization_optimization_mode": "0",
        "offload_graph_io_quantization": "1",
        "profiling_level": "off",
        "vtcm_mb": "0",
    },
)
SPECS = (_BUILT_IN, replace(_BUILT_IN, module="onnxruntime_qnn", complete=_complete))
