"""Huawei's CANN."""

from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from dynshape._config.target import Target
from dynshape._model.model import copy_of
from dynshape._model.traverse import rename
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


def _split_if_needed(settings: ProviderOptions, graph: ModelProto) -> ProviderOptions:
    """From 1.24 it claims the whole graph by default, and fails in the first run if it cannot."""
    if VERSION >= (1, 24) and any(node.op_type not in _OPERATORS for node in graph.graph.node):
        return {"enable_cann_subgraph": "1"} | settings
    return settings


def _without_scalar_inputs(model: ModelProto, settings: ProviderOptions) -> ModelProto:
    """It mangles an input of rank 0, so each comes as a vector of one and is reshaped."""
    graph = (model := copy_of(model)).graph
    others = {each.name for each in graph.output} | {each.name for each in graph.initializer}
    for value in graph.input:
        tensor, name = value.type.tensor_type, value.name
        if tensor.HasField("shape") and not tensor.shape.dim and name not in others:
            scalar, no_axes = f"{name}~scalar", f"{name}~no axes"
            rename(graph, {name: scalar})
            value.name = name
            tensor.shape.dim.add(dim_value=1)
            graph.initializer.append(numpy_helper.from_array(np.zeros(0, np.int64), no_axes))
            graph.node.insert(0, helper.make_node("Reshape", [name, no_axes], [scalar], scalar))
    return model


def _as_vector(feed: Any, shape: list[int]) -> Any:
    return np.reshape(feed, 1) if shape == [1] else feed


SPECS = (
    ProviderSpec(
        "CANNExecutionProvider",
        "onnxruntime-cann",
        booleans=DIGITS,
        fit_options=_split_if_needed,
        target=Target(operators=_OPERATORS, is_npu=True),
        fit_graph=_without_scalar_inputs,
        fit_feed=_as_vector,
        compiles_in_first_run=True,
        litter=("dump_om_model",),
    ),
)
