"""The LoRA adapters that RunOptions hold. onnxruntime feeds their weights as further inputs."""

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, TensorProto, helper

from dynshape._runtime.ort import onnxruntime_module

_UNSET = (0,) * 7  # A shape that no weight has.


def echo_model(kinds: Mapping[str, int]) -> ModelProto:
    """A model that returns these initializers, since RunOptions cannot list their adapters."""
    values = [helper.make_tensor_value_info(name, kind, None) for name, kind in kinds.items()]
    defaults = [TensorProto(name=name, data_type=kind, dims=_UNSET) for name, kind in kinds.items()]
    graph = helper.make_graph([], "adapters", values, values, defaults)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


def is_set(echoed: Any) -> bool:
    return bool(echoed.shape != _UNSET)


def without_adapters(options: Any) -> Any:
    copy = onnxruntime_module().RunOptions()
    for field in ("log_severity_level", "log_verbosity_level", "logid", "terminate"):
        setattr(copy, field, getattr(options, field))
    return copy
