"""ai.onnx.ml: each row is scored apart from the others, so the number of rows may be padded."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._compile.ir.dependence import SEGMENTABLE
from dynshape._compile.ir.facts import FLOAT32, INT64, STRING, Axis, DType, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MACHINE_LEARNING, Trait, rule
from dynshape._compile.ir.repairs import cast, filled, filled_with
from dynshape._compile.rules.standard.index import table_rows
from dynshape._sizes import Size, is_padded, product

_POINTWISE = Trait.POINTWISE | Trait.FACTORED


def _rows(node: Node, x: Tensor) -> Size:
    """The number of rows. A vector is one row."""
    features = x.shape[-1]
    node.across(x, [-1])
    if x.rank > 2 or is_padded(features):
        raise Leak("its features are padded", *x.shape[1:] or x.shape)
    return x.shape[0] if x.rank == 2 else 1


def _labels(form: Mapping[str, Any]) -> tuple[DType, int]:
    """The type of a classifier's labels, and their number."""
    if strings := form.get("classlabels_strings"):
        return STRING, len(strings)
    return INT64, len(form.get("classlabels_ints") or form["classlabels_int64s"])


@rule("Binarizer", domain=MACHINE_LEARNING, traits=_POINTWISE)
def binarize(node: Node, x: Tensor, *, threshold: float = 0) -> Tensor:
    return node.emit(x.axes, filled(node, x, 0)).but(span=(0, 1))  # A NaN would fail the run.


@rule("LabelEncoder", since=2, domain=MACHINE_LEARNING, traits=_POINTWISE)
def encode(node: Node, x: Tensor, **table: Any) -> Tensor:
    kinds = {"values_strings": STRING, "values_int64s": INT64, "values_floats": FLOAT32}
    if isinstance(values := table.get("values_tensor"), TensorProto):
        kinds["values_tensor"] = np.dtype(tensor_dtype_to_np_dtype(values.data_type))
    (dtype,) = (kind for name, kind in kinds.items() if name in table)
    return node.emit(x.axes, x).but(dtype=dtype)


@rule("CategoryMapper", "LabelEncoder", domain=MACHINE_LEARNING, traits=_POINTWISE)
def swap_labels(node: Node, x: Tensor, **table: Any) -> Tensor:
    return node.emit(x.axes, x).but(dtype=INT64 if x.dtype == STRING else STRING)


@rule("OneHotEncoder", domain=MACHINE_LEARNING, traits=_POINTWISE)
def one_hot(node: Node, x: Tensor, *, zeros: int = 1, **table: Any) -> Tensor:
    (categories,) = table.values()
    if not zeros:  # An unknown category would fail the run.
        x = filled_with(node, x, node.constant(categories[0], x.dtype), x.padded_axes)
    return node.emit([*x.axes, Axis(len(categories))], x).but(dtype=FLOAT32, span=(0, 1))


@rule("Normalizer", domain=MACHINE_LEARNING)
def normalize(node: Node, x: Tensor, *, norm: str = "MAX") -> Tensor:
    """Padded features need simpler operators, which also let ONNX infer the shape."""
    node.across(x, [-1], SEGMENTABLE)
    if x.rank > 2 or not x.axes[-1].padded:
        _rows(node, x)
        return node.emit(x.axes, x).but(dtype=FLOAT32)
    with node.repairing("take the norm apart", x.shape[-1]):
        x, reduction = cast(node, x, FLOAT32), {"MAX": "Max", "L1": "L1", "L2": "L2"}[norm]
        size = node.op(f"Reduce{reduction}", x, axes=[x.rank - 1])
        return node.op("Div", x, node.op("Where", node.op("Equal", size, 0), 1, size))


@rule("Scaler", "Imputer", domain=MACHINE_LEARNING, traits=Trait.POINTWISE)
def per_feature(node: Node, x: Tensor, **form: Any) -> Tensor:
    if any(isinstance(values, list) and len(values) > 1 for values in form.values()):
        _rows(node, x)
    return node.emit(x.axes, x).but(dtype=x.dtype if node.type == "Imputer" else FLOAT32)


@rule("ArrayFeatureExtractor", domain=MACHINE_LEARNING, traits=Trait.POINTWISE)
def extract(node: Node, x: Tensor, indices: Tensor) -> Tensor:
    if any(map(is_padded, indices.shape[1:])):
        raise Leak("it flattens its padded indices", *indices.shape)
    shape = [*(x.shape[:-1] or [1]), product(indices.shape)]
    return node.emit(shape, x, table_rows(node, indices, x.shape[-1])).but(span=x.span)


@rule("FeatureVectorizer", domain=MACHINE_LEARNING)
def vectorize(node: Node, *parts: Tensor, inputdimensions: list[int]) -> Tensor:
    for x in parts:
        node.equal(_rows(node, x), _rows(node, parts[0]))
    return node.emit([_rows(node, parts[0]), sum(inputdimensions)], *parts).but(dtype=FLOAT32)


@rule("LinearRegressor", "SVMRegressor", domain=MACHINE_LEARNING, traits=Trait.HEAVY)
@rule("TreeEnsembleRegressor", until=3, domain=MACHINE_LEARNING, traits=Trait.HEAVY)
def regress(node: Node, x: Tensor, *, targets: int = 1, n_targets: int = 0, **form: Any) -> Tensor:
    return node.emit([_rows(node, x), n_targets or targets], x).but(dtype=FLOAT32)


@rule("TreeEnsemble", domain=MACHINE_LEARNING, traits=Trait.HEAVY)
def trees(node: Node, x: Tensor, *, n_targets: int, **form: Any) -> Tensor:
    if x.rank == 2 and is_padded(x.shape[1]):  # Trees read features by number, and ignore the rest.
        node.across(x, [1])
        node.require(x.shape[1], ">=", max(form["nodes_featureids"]) + 1, certain=True)
        return node.emit([x.shape[0], n_targets], x)
    return node.emit([_rows(node, x), n_targets], x)


@rule("LinearClassifier", domain=MACHINE_LEARNING, traits=Trait.HEAVY)
@rule("TreeEnsembleClassifier", until=3, domain=MACHINE_LEARNING, traits=Trait.HEAVY)
def classify(node: Node, x: Tensor, **form: Any) -> list[Tensor]:
    rows, (dtype, classes) = _rows(node, x), _labels(form)
    if "intercepts" in form and (len(form["intercepts"]), classes) != (1, 2):
        classes = len(form["intercepts"])
    labels, scores = node.emit_all([[rows], [rows, classes]], x)
    return [labels.but(dtype=dtype), scores.but(dtype=FLOAT32)]


@rule("SVMClassifier", domain=MACHINE_LEARNING, traits=Trait.HEAVY)
def support_vectors(node: Node, x: Tensor, **form: Any) -> list[Tensor]:
    rows, (dtype, classes) = _rows(node, x), _labels(form)
    if sum(form.get("vectors_per_class", ())) and not form.get("prob_a") and classes > 2:
        classes = classes * (classes - 1) // 2  # One score for each pair.
    labels, scores = node.emit_all([[rows], [rows, classes]], x)
    return [labels.but(dtype=dtype), scores.but(dtype=FLOAT32)]
