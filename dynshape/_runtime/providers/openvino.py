"""Intel's OpenVINO. The plugin ignores two options of the built-in provider; here they work."""

import json
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from onnx import GraphProto, ModelProto, helper

from dynshape._config.target import Target
from dynshape._errors import ConfigError, ProviderError
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._runtime.providers.spec import (
    DIGITS,
    WORDS,
    FolderOption,
    Form,
    ProviderOptions,
    ProviderSpec,
    names,
)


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
        except (ValueError, AttributeError, TypeError) as error:
            raise ConfigError(
                f"OpenVINO's load_config must be a JSON object of objects: {error}."
            ) from error
        rest["load_config"] = json.dumps(config)
    return rest


def _with_inputs_in_step(model: ModelProto, settings: ProviderOptions) -> ModelProto:
    """The built-in provider counts an input that no node reads, and feeds each later one wrongly.

    Those go last. One that onnxruntime may drop, with a branch that is never taken, is returned.
    """
    graph = (model := copy_of(model)).graph
    read = {name for node in all_nodes(graph.node) for name in node.input}
    sure = set(_always_read(graph, {tensor.name for tensor in graph.initializer}))
    graph.input.sort(key=lambda value: value.name not in read)
    for value in [each for each in graph.input if each.name in read][:-1]:
        if value.name not in sure:
            kept = f"{value.name}~kept"
            graph.node.append(helper.make_node("Identity", [value.name], [kept], kept))
            graph.output.append(helper.make_value_info(kept, value.type))
    return model


def _always_read(graph: GraphProto, constants: Collection[str]) -> Iterator[str]:
    for node in graph.node:
        yield from node.input
        if not (node.op_type == "If" and node.input[0] in constants):
            for body in subgraphs(node):
                yield from _always_read(body, constants)


_BUILT_IN = ProviderSpec(
    "OpenVINOExecutionProvider",
    "onnxruntime-openvino",
    form=Form.CONTEXT,
    compiles_for_host=True,
    target=Target(narrows=True, fuses_where=True),
    fit_graph=_with_inputs_in_step,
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
    form=Form.CONTEXT,
    compiles_for_host=True,
    target=replace(_BUILT_IN.target, lacks_scan=True),
    own_cache=_BUILT_IN.own_cache,
    choose_devices=_choose_devices,
    complete=_complete,
)
SPECS = (_BUILT_IN, _PLUGIN)
