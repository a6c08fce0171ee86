"""AMD's MIGraphX. Its plugin pads by itself, and reads the same variables as dynshape does."""

from dataclasses import replace

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import (
    DIGITS,
    Capture,
    FolderOption,
    ProviderSpec,
    names,
)

# As the built-in provider lists them in 1.23. The plugin asks the library.
_OPERATORS = names(
    """ATen Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh Attention AveragePool
    BatchNormalization BiasGelu Cast Ceil Celu Clip Concat Constant ConstantFill
    ConstantOfShape Conv ConvInteger ConvTranspose Cos Cosh CumSum DepthToSpace
    DequantizeLinear Div Dropout DynamicQuantizeLinear Einsum Elu Equal Erf Exp Expand
    EyeLike FastGelu Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm
    GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GroupNorm GroupNormalization
    GroupQueryAttention HardSigmoid HardSwish Identity If ImageScaler InstanceNormalization
    IsNan LRN LSTM LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Loop
    LpNormalization MatMul MatMulInteger MatMulNBits Max MaxPool Mean Min Mod Mul
    MultiHeadAttention Multinomial Neg NegativeLogLikelihoodLoss NhwcConv NonMaxSuppression
    NonZero Not OneHot Or PRelu Pad Pow QLinearAdd QLinearConv QLinearMatMul QuantizeLinear
    QuickGelu RNN RandomNormal RandomNormalLike RandomUniform RandomUniformLike Range
    Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence Roialign
    RotaryEmbedding Round Scatter ScatterElements ScatterND Selu Shape Sigmoid Sign
    SimplifiedLayerNormalization Sin Sinh SkipLayerNormalization
    SkipSimplifiedLayerNormalization Slice Softmax SoftmaxCrossEntropyLoss Softplus Softsign
    SpaceToDepth Split Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose
    Trilu Unsqueeze Upsample Where Xor"""
)
_COMPILE_VARIABLES = """BF16_ENABLE COMPUTE_MODE EXHAUSTIVE_TUNE FP16_ENABLE FP8_ENABLE
    INT8_CALIBRATION_TABLE_NAME INT8_ENABLE INT8_USE_NATIVE_CALIBRATION_TABLE MLSS_USE_SPECIFIC_OPS
    MODEL_ARCH"""
_CACHE_VARIABLES = ("ORT_MIGRAPHX_CACHE_DIR", "ORT_MIGRAPHX_MODEL_CACHE_PATH")
_PADDING_OPTIONS = """compile_batches max_dynamic_batch migraphx_compile_batches
    migraphx_max_dynamic_batch static_pad_inputs static_pad_outputs static_pad_seq
    static_pad_seq_len"""
_CALIBRATION_TABLE = ("int8_calibration_table_name", "migraphx_int8_calibration_table_name")

_BUILT_IN = ProviderSpec(
    "MIGraphXExecutionProvider",
    "onnxruntime-migraphx",
    booleans=DIGITS,
    dropped=names(_PADDING_OPTIONS),
    variables=(*(f"ORT_MIGRAPHX_{name}" for name in _COMPILE_VARIABLES.split()), *_CACHE_VARIABLES),
    target=Target(operators=_OPERATORS),
    calibration=(*_CALIBRATION_TABLE, "ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME"),
    own_cache=FolderOption("migraphx_model_cache_dir"),
    cache_variables=_CACHE_VARIABLES,
    capture=Capture("hip_graph_enable", None, "ORT_MIGRAPHX_HIP_GRAPH_ENABLE"),
)
_PLUGIN = replace(
    _BUILT_IN,
    package="onnxruntime-ep-migraphx",
    module="onnxruntime_ep_migraphx",
    published=False,  # That name holds only a placeholder.
    pads_again=True,
    own_cache=FolderOption("cache_dir", files=_CALIBRATION_TABLE),
)
_AMDGPU = replace(
    _PLUGIN,
    name="AMDGPUExecutionProvider",
    package="onnxruntime-ep-amdgpu",
    module="onnxruntime_ep_amdgpu",
)
SPECS = (_BUILT_IN, _PLUGIN, _AMDGPU)
