"""AMD's MIGraphX. Its plugin pads by itself, and reads the same variables as dynshape does."""

from dataclasses import replace

from onnx import ModelProto

from dynshape._config.buckets import Fixed
from dynshape._config.settings import Environment, Source, provider_variable
from dynshape._config.target import Target
from dynshape._errors import ProviderError
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, rename
from dynshape._runtime.providers.spec import (
    DIGITS,
    Capture,
    FolderOption,
    ProviderOptions,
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


def _with_unique_names(model: ModelProto, settings: ProviderOptions) -> ModelProto:
    """A variable puts all graphs into one cache, where it knows them by their tensors' names.

    Two fine-tunes would share a program, so the tensors take on the hash in the graph's name.
    """
    if not any(map(provider_variable, _CACHE_VARIABLES)):
        return model
    graph = (model := copy_of(model)).graph
    inner = {tensor.name for tensor in graph.initializer}
    table = provider_variable("ORT_MIGRAPHX_INT8_CALIBRATION_TABLE_NAME")
    if not table and not any(map(settings.get, _CALIBRATION_TABLE)):  # A table names the results.
        inner.update(name for node in graph.node for name in node.output if name)
    inner -= {value.name for value in (*graph.input, *graph.output)}
    rename(graph, {name: f"{name}~{graph.name}" for name in inner})
    return model


def _refuse_second_padding(model: ModelProto) -> None:
    """Raise if the variables would make the plugin pad this static graph. No option stops it."""
    sizes = {
        f"{value.name}:{axis}": dim.dim_value
        for value in model.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    }
    # It takes the batch from its first input with an axis, and lists them as the nodes read them.
    read = (f"{name}:0" for node in all_nodes(model.graph.node) for name in node.input)
    batch = next((sizes[axis] for axis in read if axis in sizes), 0)
    for setting in Environment.read().settings:
        if setting.source is Source.MIGRAPHX and isinstance(setting.buckets, Fixed):
            targets = setting.buckets.sizes
            pads_batch = setting.optional and 0 < batch < max(targets) and batch not in targets
            if pads_batch or 1 < sizes.get(str(setting.key), 0) < max(targets):
                raise ProviderError(
                    "MIGraphX would pad it a second time, and not exactly, because of "
                    f"{setting.where}. Unset that, and give the sizes in `dims` or DYNSHAPE_DIMS."
                )


_BUILT_IN = ProviderSpec(
    "MIGraphXExecutionProvider",
    "onnxruntime-migraphx",
    booleans=DIGITS,
    dropped=names(_PADDING_OPTIONS),
    variables=(*(f"ORT_MIGRAPHX_{name}" for name in _COMPILE_VARIABLES.split()), *_CACHE_VARIABLES),
    target=Target(operators=_OPERATORS),
    fit_graph=_with_unique_names,
    own_cache=FolderOption("migraphx_model_cache_dir"),
    cache_variables=_CACHE_VARIABLES,
    capture=Capture("hip_graph_enable", None, "ORT_MIGRAPHX_HIP_GRAPH_ENABLE"),
)
_PLUGIN = replace(
    _BUILT_IN,
    package="onnxruntime-ep-migraphx",
    module="onnxruntime_ep_migraphx",
    published=False,  # That name holds only a placeholder.
    check_graph=_refuse_second_padding,
    own_cache=FolderOption("cache_dir", files=_CALIBRATION_TABLE),
)
_AMDGPU = replace(
    _PLUGIN,
    name="AMDGPUExecutionProvider",
    package="onnxruntime-ep-amdgpu",
    module="onnxruntime_ep_amdgpu",
)
SPECS = (_BUILT_IN, _PLUGIN, _AMDGPU)
