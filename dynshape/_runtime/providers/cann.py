"""Huawei's CANN."""

from collections.abc import Set

from dynshape._config.target import Target
from dynshape._runtime.ort import VERSION
from dynshape._runtime.providers.spec import DIGITS, ProviderOptions, ProviderSpec, names

# What its graph mode takes.
_OPERATORS = names(
    """Abs Acos Acosh Add And ArgMax ArgMin Asin Asinh Atan Atanh AveragePool BatchNormalization
    BitShift Cast Ceil Celu Clip Compress Concat Constant ConstantOfShape Conv ConvTranspose
    Cos Cosh CumSum DepthToSpace Det Div Dropout Elu Equal Erf Exp Expand EyeLike Flatten Floor
    Gather GatherElements GatherND Gemm GlobalAveragePool GlobalLpPool GlobalMaxPool Greater
    GreaterOrEqual HardSigmoid HardSwish Hardmax Identity InstanceNormalization LRN LSTM
    LeakyRelu Less LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul Max MaxPool
    MaxRoiPool MaxUnpool Mean MeanVarianceNormalization Min Mod Mul Multinomial Neg
    NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Reshape Resize ReverseSequence RoiAlign
    Round Scatter ScatterElements ScatterND Selu Shape Shrink Sigmoid Sign Sin Sinh Size Slice
    Softmax SoftmaxCrossEntropyLoss Softplus Softsign SpaceToDepth Split Sqrt Squeeze Sub Sum
    Tanh TfIdfVectorizer ThresholdedRelu Tile TopK Transpose Unsqueeze Where Xor"""
)
_FULL_PRECISION = ("force_fp32", "must_keep_origin_dtype")  # Its default is force_fp16.


def _split_if_needed(settings: ProviderOptions, operators: Set[str]) -> ProviderOptions:
    """Let CANN take part of a graph. From 1.24 it claims all, and fails at the first run."""
    if VERSION >= (1, 24) and not operators <= _OPERATORS:
        return {"enable_cann_subgraph": "1"} | settings
    return settings


SPECS = (
    ProviderSpec(
        "CANNExecutionProvider",
        "onnxruntime-cann",
        booleans=DIGITS,
        fit_options=_split_if_needed,
        run_time=names("arena_extend_strategy dump_graphs npu_mem_limit"),
        defaults={"device_id": "0", "enable_cann_graph": "1"},
        in_halves=lambda settings: settings.get("precision_mode") not in _FULL_PRECISION,
        target=Target(operators=_OPERATORS, is_npu=True),
        vector_scalars=True,  # It mangles an input of rank 0.
        compiles_in_first_run=True,
        litter=("dump_om_model",),
    ),
)
