"""Intel's OpenVINO. The plugin ignores two options of the built-in provider; here they work."""

import json
from dataclasses import replace
from typing import Any

from dynshape._config.target import Target
from dynshape._errors import ConfigError, ProviderError
from dynshape._runtime.providers.spec import (
    DIGITS,
    WORDS,
    FolderOption,
    Form,
    ProviderOptions,
    ProviderSpec,
    names,
)
from dynshape._signals import unless_signalled


def _choose_devices(devices: list[Any], settings: ProviderOptions) -> list[Any]:
    """Follow `device_type`: CPU, GPU, GPU.1, NPU, AUTO or AUTO:GPU,CPU."""
    choice = settings.get("device_type", "CPU").upper()
    mode, _, names = choice.rpartition(":") if choice != "AUTO" else (choice, "", "")
    by_name = {
        each.ep_metadata["ov_device"]: each
        for each in devices
        if each.ep_metadata.get("ov_meta_device", "") == mode
    }
    if first_gpu := by_name.get("GPU.0"):
        by_name.setdefault("GPU", first_gpu)
    wanted = names.split(",") if names else list(by_name)
    if not wanted or not by_name.keys() >= set(wanted):
        present = sorted({each.ep_metadata["ov_device"] for each in devices})
        raise ProviderError(
            f"OpenVINO has no device for device_type={choice}. It finds: {', '.join(present)}. "
            "Choose one of these, or install the device's driver."
        )
    return list(dict.fromkeys(by_name[name] for name in wanted))


def _complete(settings: ProviderOptions, devices: list[Any]) -> ProviderOptions:
    """Move `cache_dir` into `load_config`, where the plugin looks for it."""
    rest = {
        key: value for key, value in settings.items() if key not in ("cache_dir", "device_type")
    }
    if folder := settings.get("cache_dir"):
        try:
            config = json.loads(rest.get("load_config") or "{}")
            for each in devices:
                config.setdefault(each.ep_metadata["ov_device"], {})["CACHE_DIR"] = folder
        except unless_signalled(ValueError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"OpenVINO's load_config must be a JSON object of objects: {error}."
            ) from error
        rest["load_config"] = json.dumps(config)
    return rest


def _in_halves(settings: ProviderOptions) -> bool:
    """Whether it computes in float16. The NPU does, the GPU by default, and AUTO may."""
    device, precision = settings.get("device_type", "CPU").upper(), settings.get("precision")
    if "NPU" in device or device == "AUTO" or '"f16"' in settings.get("load_config", "").lower():
        return True
    return "GPU" in device and precision not in ("FP32", "ACCURACY")


_BUILT_IN = ProviderSpec(
    "OpenVINOExecutionProvider",
    "onnxruntime-openvino",
    form=Form.CONTEXT,
    compiles_for_host=True,
    target=Target(narrows=True, widens=True, fuses_where=True, closed_loops=True),
    in_halves=_in_halves,
    miscounts_inputs=True,
    refuses_echoes=True,
    run_time=names("model_priority"),
    own_cache=FolderOption("cache_dir"),
    booleans=WORDS,
    flags=names(
        "disable_dynamic_shapes enable_causallm enable_opencl_throttling enable_qdq_optimizer"
    ),
)
_PLUGIN = ProviderSpec(
    _BUILT_IN.name,
    "onnxruntime-ep-openvino",
    "onnxruntime_ep_openvino",
    booleans=DIGITS,
    only_on="Intel hardware",
    refuses_echoes=True,
    form=Form.CONTEXT,
    compiles_for_host=True,
    target=replace(_BUILT_IN.target, lacks_scan=True, closed_loops=False),
    in_halves=_in_halves,
    defaults={"device_type": "CPU"},
    own_cache=_BUILT_IN.own_cache,
    choose_devices=_choose_devices,
    complete=_complete,
)
SPECS = (_BUILT_IN, _PLUGIN)
