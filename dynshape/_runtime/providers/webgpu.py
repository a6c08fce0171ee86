"""WebGPU, on Vulkan, Direct3D or Metal."""

from dataclasses import replace

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import DIGITS, Capture, ProviderSpec, names

# From the kernel registry of the plugin, 0.4.
_OPERATORS = names(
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
_BUILT_IN = ProviderSpec(
    "WebGpuExecutionProvider",
    "onnxruntime-webgpu",
    booleans=DIGITS,
    target=Target(operators=_OPERATORS),
    memory="webgpu",
    runs_in_place=True,
    exclusive=True,  # Its sessions share one command encoder, with no lock.
    capture=Capture("enableGraphCapture"),
)
SPECS = (
    _BUILT_IN,
    replace(_BUILT_IN, package="onnxruntime-ep-webgpu", module="onnxruntime_ep_webgpu"),
)
