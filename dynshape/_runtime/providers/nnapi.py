"""Android's NNAPI."""

from dynshape._config.target import Target
from dynshape._runtime.providers.spec import ProviderSpec, names

# Its builders in 1.23.
_OPERATORS = names(
    """Abs Add AveragePool BatchNormalization Cast Clip Concat Conv DepthToSpace DequantizeLinear
    Div Elu Exp Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Identity LRN
    LeakyRelu Log MatMul Max MaxPool Min Mul Neg PRelu Pad Pow QLinearAdd QLinearAveragePool
    QLinearConv QLinearMatMul QLinearMul QLinearSigmoid QuantizeLinear ReduceMean Relu
    Reshape Resize Sigmoid Sin Slice Softmax Split Sqrt Squeeze Sub Tanh Transpose Unsqueeze"""
)
SPECS = (ProviderSpec("NnapiExecutionProvider", target=Target(operators=_OPERATORS, is_npu=True)),)
