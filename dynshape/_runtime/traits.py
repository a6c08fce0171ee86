"""Everything that differs between execution providers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._runtime import migraphx, openvino, qnn

Settings = dict[str, str]


class Form(StrEnum):
    """How a compiled bucket is kept on disk."""

    CONTEXT = "context"  # The provider's compiled code, in an EPContext model.
    OPTIMIZED = "optimized"  # onnxruntime's optimised graph, with prepacked weights.
    STATIC = "static"  # Our static graph, beside the provider's own cache if it has one.


@dataclass(frozen=True)
class Folder:
    """A provider option that names a folder, which buckets must not share."""

    option: str
    switch: str | None = None
    # Options that name input files, which the provider looks for in that folder.
    files: tuple[str, ...] = ()

    def asked_for(self, settings: Mapping[str, str]) -> Path | None:
        """The folder that the user's settings would have the provider write to."""
        on = settings.get(self.switch) == "1" if self.switch else settings.get(self.option)
        return Path(settings.get(self.option, "")) if on else None

    def redirect(self, settings: Settings, folder: Path) -> Settings:
        home = Path(settings.get(self.option, "")).absolute()
        return (
            settings
            | {key: str(home / settings[key]) for key in self.files if settings.get(key)}
            | {self.option: str(folder)}
            | ({self.switch: "1"} if self.switch else {})
        )


def _best_device(devices: list[Any], settings: Settings) -> list[Any]:
    return sorted(devices, key=lambda each: each.device.type.name != "NPU")[:1]


@dataclass(frozen=True)
class Traits:
    package: str | None = None
    module: str | None = None  # Of a plugin. It has `get_library_path`.
    only_on: str | None = None  # What a plugin is limited to, where the built-in provider is not.
    form: Form = Form.STATIC
    takes_nodes: bool = True
    compiles_for_host: bool = False  # Its code depends on this processor's instruction set.
    saturates: bool = False  # It computes in half precision, with no infinity.
    own_cache: Folder | None = None
    own_dump: Folder | None = None
    # Variables that override its options, and those among them that move its cache.
    variables: tuple[str, ...] = ()
    cache_variables: tuple[str, ...] = ()
    # How it spells false and true, and the options for which "0" and "1" mean that.
    booleans: tuple[str, str] = ("0", "1")
    flags: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # Switches that replay fixed addresses, ignoring the feeds.
    dropped: tuple[str, ...] = ()  # Options that would pad a second time.
    litter: tuple[str, ...] = ()  # Switches, on by default, that write to the current folder.
    choose_devices: Callable[[list[Any], Settings], list[Any]] = _best_device
    complete: Callable[[Settings, list[Any]], Settings] = lambda settings, devices: settings
    check_graph: Callable[[ModelProto], None] = lambda graph: None


_QNN = Traits(
    "onnxruntime-qnn",
    form=Form.CONTEXT,
    saturates=True,
    own_dump=Folder("json_qnn_graph_dir", "dump_json_qnn_graph"),
)
_OPENVINO = Traits(
    "onnxruntime-openvino", form=Form.CONTEXT, compiles_for_host=True, own_cache=Folder("cache_dir")
)
_MIGRAPHX = Traits(
    "onnxruntime-migraphx",
    own_cache=Folder("migraphx_model_cache_dir"),
    variables=migraphx.COMPILE_VARIABLES,
    cache_variables=("ORT_MIGRAPHX_CACHE_DIR", "ORT_MIGRAPHX_MODEL_CACHE_PATH"),
    dropped=migraphx.PADDING_OPTIONS,
    check_graph=migraphx.refuse_second_padding,
)

BUILT_IN = {
    "AzureExecutionProvider": Traits(takes_nodes=False),
    "CANNExecutionProvider": Traits("onnxruntime-cann", litter=("dump_om_model",)),
    "CPUExecutionProvider": Traits(form=Form.OPTIMIZED, compiles_for_host=True),
    "CUDAExecutionProvider": Traits("onnxruntime-gpu", refused=("enable_cuda_graph",)),
    "CoreMLExecutionProvider": Traits(own_cache=Folder("ModelCacheDirectory")),
    "DmlExecutionProvider": Traits("onnxruntime-directml"),
    "MIGraphXExecutionProvider": _MIGRAPHX,
    "OpenVINOExecutionProvider": replace(
        _OPENVINO, booleans=("False", "True"), flags=openvino.FLAGS
    ),
    "QNNExecutionProvider": _QNN,
    "TensorrtExecutionProvider": Traits(
        "onnxruntime-gpu",
        own_cache=Folder(
            "trt_engine_cache_path",
            "trt_engine_cache_enable",
            files=("trt_int8_calibration_table_name",),
        ),
        refused=("trt_cuda_graph_enable",),
    ),
}

PLUGINS = {
    "MIGraphXExecutionProvider": replace(
        _MIGRAPHX,
        package="onnxruntime-ep-migraphx",
        module="onnxruntime_ep_migraphx",
        own_cache=Folder(
            "cache_dir",
            files=("int8_calibration_table_name", "migraphx_int8_calibration_table_name"),
        ),
    ),
    "OpenVINOExecutionProvider": replace(
        _OPENVINO,
        package="onnxruntime-ep-openvino",
        module="onnxruntime_ep_openvino",
        only_on="Intel hardware",
        choose_devices=openvino.choose_devices,
        complete=openvino.complete,
    ),
    "QNNExecutionProvider": replace(_QNN, module="onnxruntime_qnn", complete=qnn.complete),
}

UNKNOWN = Traits(refused=("enable_cuda_graph", "enableGraphCapture"))
