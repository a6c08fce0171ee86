"""AMD's MIGraphX. Its plugin pads by itself, and reads the same variables as dynshape does."""

from dataclasses import replace

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import (
    DIGITS,
    Capture,
    FolderOption,
    ProviderSpec,
    any_on,
    names,
)

# As the built-in provider lists them in 1.23, with IsNaN and RoiAlign misspelt, so that it lacks
# those two. The plugin asks the library. Trilu is left out, as its offset must be a constant.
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
    Unsqueeze Upsample Where Xor"""
)
_COMPILE_VARIABLES = """BF16_ENABLE COMPILE_TARGET COMPUTE_MODE CPU_CONTROL_FLOW EXHAUSTIVE_TUNE
    FP16_ENABLE FP8_ENABLE INT8_CALIBRATION_TABLE_NAME INT8_ENABLE INT8_USE_NATIVE_CALIBRATION_TABLE
    MLSS_USE_SPECIFIC_OPS MODEL_ARCH"""
# With these it replaces axis 0 of each partition's inputs, or pads them with no mask.
_PADDING_VARIABLES = "COMPILE_BATCHES MAX_DYNAMIC_BATCH STATIC_PAD_SEQ"
_RUN_TIME_OPTIONS = """arena_extend_strategy coalesce_io has_user_compute_stream hip_graph_enable
    mem_limit precompile_at_load user_compute_stream"""
_SWITCHES = "bf16_enable exhaustive_tune fp16_enable fp8_enable int8_enable"
_CACHE_VARIABLES = ("ORT_MIGRAPHX_CACHE_DIR", "ORT_MIGRAPHX_MODEL_CACHE_PATH")
_PADDING_OPTIONS = """compile_batches max_dynamic_batch migraphx_compile_batches
    migraphx_max_dynamic_batch static_pad_inputs static_pad_outputs static_pad_seq
    static_pad_seq_len"""
_CALIBRATION_TABLE = ("int8_calibration_table_name", "migraphx_int8_calibration_table_name")


def _variables(text: str) -> tuple[str, ...]:
    return tuple(f"ORT_MIGRAPHX_{name}" for name in text.split())


def _spelt_both_ways(text: str) -> list[str]:
    """The built-in provider starts its options with `migraphx_`, and the plugin does not."""
    return [prefix + name for name in text.split() for prefix in ("", "migraphx_")]


_BUILT_IN = ProviderSpec(
    "MIGraphXExecutionProvider",
    "onnxruntime-migraphx",
    booleans=DIGITS,
    dropped=names(_PADDING_OPTIONS),
    run_time=frozenset(_spelt_both_ways(_RUN_TIME_OPTIONS)),
    defaults=dict.fromkeys(["device_id", *_spelt_both_ways(_SWITCHES)], "0"),
    variables=(*_variables(_COMPILE_VARIABLES), *_CACHE_VARIABLES),
    hidden=_variables(_PADDING_VARIABLES),
    calibration=(*_CALIBRATION_TABLE, "ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME"),
    table_folders=("cache_dir", "ORT_MIGRAPHX_CACHE_PATH", *_CACHE_VARIABLES),
    target=Target(operators=_OPERATORS, lacks_fused=True, lacks_scan=True),
    in_halves=any_on(*_spelt_both_ways("fp16_enable"), "ORT_MIGRAPHX_FP16_ENABLE"),
    compiles_in_first_run=True,  # If an input has rank 0, and in some builds if it has a cache.
    widens_scalars=True,
    most_foreign_nodes=10,
    own_cache=FolderOption("migraphx_model_cache_dir"),
    cache_variables=_CACHE_VARIABLES,
    capture=Capture("hip_graph_enable", None, "ORT_MIGRAPHX_HIP_GRAPH_ENABLE"),
)
# It can write EPContext models, but none with a partition that takes a scalar or has a size that
# depends on the data. Its own cache holds the same compiled programs, for any graph.
_PLUGIN = replace(
    _BUILT_IN,
    package="onnxruntime-ep-migraphx",
    module="onnxruntime_ep_migraphx",
    published=False,  # That name holds only a placeholder.
    renamed={"migraphx_model_cache_dir": "cache_dir"},
    target=replace(_BUILT_IN.target, operators=_OPERATORS | {"IsNaN", "RoiAlign"}),
    most_foreign_nodes=None,
    own_cache=FolderOption("cache_dir", files=_CALIBRATION_TABLE),
)
_AMDGPU = replace(
    _PLUGIN,
    name="AMDGPUExecutionProvider",
    package="onnxruntime-ep-amdgpu",
    module="onnxruntime_ep_amdgpu",
)
SPECS = (_BUILT_IN, _PLUGIN, _AMDGPU)
