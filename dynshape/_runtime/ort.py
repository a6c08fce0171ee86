"""onnxruntime itself."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import onnxruntime
from onnx import ModelProto, parser
from onnxruntime.capi import _pybind_state as native
from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession as InferenceSession

from dynshape._model import Model
from dynshape._runtime.job import Run

CPU = "CPUExecutionProvider"
RUN_ERRORS: tuple[type[Exception], ...] = tuple(
    kind for kind in vars(native).values() if isinstance(kind, type) and issubclass(kind, Exception)
)
_PROBE = parser.parse_model(
    '<ir_version: 8, opset_import: ["": 13]> probe (float[1] x) => (float[1] y) { y = Relu(x) }'
).SerializeToString()


def copy_options(options: Any) -> Any:
    return InferenceSession(_PROBE, options, [CPU]).get_session_options()


def onnxruntime_module() -> ModuleType:
    module: ModuleType = onnxruntime
    return module


def to_numpy(value: Any) -> Any:
    return value.numpy()


def to_ort_value(array: Any) -> Any:
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def reference(model: Model, proto: ModelProto) -> Run:
    run: Run = InferenceSession(model.serialize(proto), None, [CPU])._sess.run
    return run


@dataclass(frozen=True)
class Adopted:
    source: str | bytes
    sess_options: Any
    providers: list[str]
    provider_options: list[dict[str, str]] | None
    run: Run


def adopt(session: Any) -> Adopted:
    source = session._model_path or session._model_bytes
    return Adopted(source, session.get_session_options(), [CPU], None, session._sess.run)
