"""The values of tiny constant results that no rule works out, such as the side of a patch grid."""

from collections.abc import Callable, Mapping
from typing import Any

from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from dynshape._compile.ir.arithmetic import plain_values, small_shape
from dynshape._compile.ir.facts import Fact, Tensor, span_of
from dynshape._compile.ir.registry import operator_of
from dynshape._sizes import product

# Runs a model that has no inputs and one output. None if it cannot.
Evaluate = Callable[[ModelProto], NDArray[Any] | None]

_MOST_ELEMENTS = 8  # Enough for a shape. Each result costs a session.


class ConstantFolder:
    """Computes small constants with onnxruntime itself, since a last bit can decide a size."""

    def __init__(self, evaluate: Evaluate, opsets: Mapping[str, int]) -> None:
        self.evaluate, self._opsets = evaluate, opsets
        self._results: dict[bytes, NDArray[Any] | None] = {}

    def fold(self, node: NodeProto, facts: dict[str, Fact]) -> None:
        y = facts.get(node.output[0]) if len(node.output) == 1 else None
        if type(y) is not Tensor or y.value is not None or y.dtype.kind not in "biuf":
            return
        sizes, schema = small_shape(y.axes), operator_of(node, self._opsets).schema
        if sizes is None or product(sizes) not in range(_MOST_ELEMENTS + 1):
            return
        values = {name: facts[name] for name in node.input if name}
        arrays = {n: plain_values(x) if isinstance(x, Tensor) else None for n, x in values.items()}
        if getattr(schema, "non_deterministic", True) or any(a is None for a in arrays.values()):
            return
        result = self._run(node, arrays)
        if result is not None and (list(result.shape), result.dtype) == (sizes, y.dtype):
            facts[node.output[0]] = y.but(value=result.astype(object), span=span_of(result))

    def _run(self, node: NodeProto, arrays: Mapping[str, Any]) -> NDArray[Any] | None:
        names = {name: f"x{index}" for index, name in enumerate(arrays)}
        inputs = [names.get(name, "") for name in node.input]
        bare = helper.make_node(node.op_type, inputs, ["y"], domain=node.domain)
        bare.attribute.extend(node.attribute)
        stored = [numpy_helper.from_array(array, names[name]) for name, array in arrays.items()]
        graph = helper.make_graph([bare], "fold", [], [ValueInfoProto(name="y")], stored)
        imports = [helper.make_opsetid(*opset) for opset in self._opsets.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=10)
        if (key := model.SerializeToString()) not in self._results:
            self._results[key] = self.evaluate(model)
        return self._results[key]
