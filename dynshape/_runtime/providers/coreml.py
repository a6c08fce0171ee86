"""Apple's Core ML."""

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import DIGITS, FolderOption, ProviderSpec, names

# Its builders in 1.23. Later ones add Where and And, but only for an ML Program, and not Less.
_OPERATORS = names(
    """Add ArgMax AveragePool BatchNormalization Cast Clip Concat Conv ConvTranspose DepthToSpace
    Div Erf Flatten Gather Gelu Gemm GlobalAveragePool GlobalMaxPool GridSample
    GroupNormalization InstanceNormalization LRN LayerNormalization LeakyRelu MatMul Max
    MaxPool Mul PRelu Pad Pow Reciprocal ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    Relu Reshape Resize Round Shape Sigmoid Slice Softmax Split Sqrt Squeeze Sub Tanh
    Transpose Unsqueeze"""
)
SPECS = (
    ProviderSpec(
        "CoreMLExecutionProvider",
        booleans=DIGITS,
        target=Target(operators=_OPERATORS, is_npu=True),
        own_cache=FolderOption("ModelCacheDirectory"),
    ),
)
