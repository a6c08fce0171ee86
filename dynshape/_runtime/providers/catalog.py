"""The providers that dynshape knows, by name. The more involved ones have modules of their own."""

from dataclasses import replace

from dynshape._config.target import Target
from dynshape._runtime.ort import CPU
from dynshape._runtime.providers import cann, migraphx, nvidia, openvino, qnn
from dynshape._runtime.providers.spec import (
    DIGITS,
    WORDS,
    Capture,
    FolderOption,
    Form,
    ProviderSpec,
    names,
)

# Core ML's builders in 1.23. Later ones add Where and And, but only for an ML Program, and no Less.
_COREML_OPERATORS = names(
    """Add ArgMax AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose DepthToSpace
    Div Erf Flatten Gather Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample
    GroupNormalization InstanceNormalization LRN LayerNormalization LeakyRelu MatMul Max
    MaxPool Mul PRelu Pad Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize Round Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tanh
    Transpose Unsqueeze"""
)
# NNAPI's builders in 1.23.
_NNAPI_OPERATORS = names(
    """Abs Add AveragePool BatchNormalization Cast Clip Concat Conv DepthToSpace DequantizeLinear
    Div Elu Exp Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Identity LRN
    LeakyRelu Log MatMul Max MaxPool Min Mul Neg PRelu Pad Pow QLinearAdd QLinearAveragePool
    QLinearConv QLinearMatMul QLinearMul QLinearSigmoid QuantizeLinear ReduceMean Relu
    Reshape Resize Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze"""
)
# From the kernel registry of WebGPU's plugin, 0.4.
_WEBGPU_OPERATORS = names(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BiasAdd BiasGelu BiasSplitGelu Cast CausalConvWithState Ceil Clip
    Concat Conv ConvTranspose Cos Cosh CumSum DFT DepthToSpace DequantizeLinear Div Einsum
    Elu Equal Erf Exp Expand FastGelu Flatten Floor FusedConv GRU Gather
    GatherBlockQuantized GatherElements GatherND Gelu Gemm GlobalAveragePool GlobalMaxPool
    Greater GreaterOrEqual GridSample GroupQueryAttention HardSigmoid HardSwish Identity If
    InstanceNormalization LSTM LayerNormalization LeakyRelu Less LessOrEqual LinearAttention
    Log LpNormalization MatMul MatMulBnb4 MatMulNBits Max MaxPool Min Mul MultiHeadAttention
    Neg Not PRelu Pad PagedAttention Pow QMoE QuickGelu RMSNormalization Range Reciprocal
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Resize RotaryEmbedding ScatterElements ScatterND
    Shape Sigmoid SimplifiedLayerNormalization Sin Sinh SkipLayerNormalization
    SkipSimplifiedLayerNormalization Slice Softmax Softplus Split Sqrt Squeeze Sub Tan Tanh
    ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze Where"""
)

_WEBGPU = ProviderSpec(
    "WebGpuExecutionProvider",
    "onnxruntime-webgpu",
    booleans=DIGITS,
    target=Target(operators=_WEBGPU_OPERATORS),
    memory="webgpu",
    runs_in_place=True,
    exclusive=True,  # Its sessions share one command encoder, with no lock.
    capture=Capture("enableGraphCapture"),
)
_SPECS = (
    ProviderSpec(
        CPU,
        form=Form.OPTIMIZED,
        compiles_for_host=True,
        runs_in_place=True,
        target=Target(scatters_in_place=True, attends_as_cpu=True),
    ),
    ProviderSpec("AzureExecutionProvider", takes_nodes=False),  # Plain wheels list it first.
    ProviderSpec("ACLExecutionProvider", booleans=WORDS, flags=names("enable_fast_math")),
    ProviderSpec(
        "CoreMLExecutionProvider",
        booleans=DIGITS,
        run_time=names("ProfileComputePlan"),
        defaults={"MLComputeUnits": "ALL", "ModelFormat": "NeuralNetwork"},
        in_halves=lambda settings: settings.get("MLComputeUnits") != "CPUOnly",
        target=Target(operators=_COREML_OPERATORS, is_npu=True),
        own_cache=FolderOption("ModelCacheDirectory"),
    ),
    ProviderSpec(
        "DmlExecutionProvider",
        "onnxruntime-directml",
        booleans=WORDS,
        flags=names("disable_metacommands"),
        memory="dml",
        capture=Capture(entry="ep.dml.enable_graph_capture"),
    ),
    ProviderSpec("NnapiExecutionProvider", target=Target(operators=_NNAPI_OPERATORS, is_npu=True)),
    ProviderSpec(
        "VitisAIExecutionProvider",  # It comes with the installer of AMD's Ryzen AI.
        form=Form.CONTEXT,
        own_cache=FolderOption("cache_dir"),
        key_option="cache_key",
    ),
    _WEBGPU,
    replace(_WEBGPU, package="onnxruntime-ep-webgpu", module="onnxruntime_ep_webgpu"),
    *cann.SPECS,
    *migraphx.SPECS,
    *nvidia.SPECS,
    *openvino.SPECS,
    *qnn.SPECS,
)
BUILT_IN = {spec.name: spec for spec in _SPECS if not spec.module}
PLUGINS = {spec.name: spec for spec in _SPECS if spec.module}
UNKNOWN = ProviderSpec("", refused=("enable_cuda_graph", "enableGraphCapture"))
