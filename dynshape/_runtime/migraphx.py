"""MIGraphX pads by itself, and reads the same variables as dynshape does."""

import re

from onnx import ModelProto

from dynshape._config.settings import provider_variable
from dynshape._errors import ProviderError

_PREFIX = "ORT_MIGRAPHX_"

COMPILE_VARIABLES = tuple(
    _PREFIX + name
    for name in (
        "BF16_ENABLE",
        "COMPUTE_MODE",
        "EXHAUSTIVE_TUNE",
        "FP16_ENABLE",
        "FP8_ENABLE",
        "INT8_CALIBRATION_TABLE_NAME",
        "INT8_ENABLE",
        "INT8_USE_NATIVE_CALIBRATION_TABLE",
        "MLSS_USE_SPECIFIC_OPS",
        "MODEL_ARCH",
    )
)
PADDING_OPTIONS = (
    "compile_batches",
    "max_dynamic_batch",
    "migraphx_compile_batches",
    "migraphx_max_dynamic_batch",
    "static_pad_inputs",
    "static_pad_outputs",
    "static_pad_seq",
    "static_pad_seq_len",
)


def refuse_second_padding(graph: ModelProto) -> None:
    """Raise if the variables would make MIGraphX pad this static graph's inputs again.

    No option overrides them. Buckets that come from the variables themselves always pass.
    """
    shapes = {
        value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        for value in graph.graph.input
    }
    if cause := _pads_batch(shapes) or _pads_sequence(shapes):
        raise ProviderError(
            f"MIGraphX would pad it a second time, and not exactly, because of {_PREFIX}{cause}. "
            "Unset that variable, or use only the bucket sizes that it names."
        )


def _pads_batch(shapes: dict[str, list[int]]) -> str | None:
    batch = next((shape[0] for shape in shapes.values() if shape), 0)
    if ladder := _numbers("COMPILE_BATCHES"):
        return "COMPILE_BATCHES" if 0 < batch < max(ladder) and batch not in ladder else None
    largest = max(_numbers("MAX_DYNAMIC_BATCH"), default=0)
    if largest and batch.bit_count() > 1 and batch < 1 << (largest - 1).bit_length():
        return "MAX_DYNAMIC_BATCH"
    return None


def _pads_sequence(shapes: dict[str, list[int]]) -> str | None:
    if _text("STATIC_PAD_SEQ").lower() not in ("1", "true", "on", "enable", "enabled"):
        return None
    target = max(_numbers("STATIC_PAD_SEQ_LEN") or shapes.get("attention_mask", [])[1:2], default=0)
    for item in _text("STATIC_PAD_INPUTS").split(","):
        name, _, axis = item.strip().partition(":")
        index = int(axis) if axis.strip().isdecimal() else 1
        if any(1 < size < target for size in shapes.get(name, [])[index : index + 1]):
            return "STATIC_PAD_SEQ"
    return None


def _text(name: str) -> str:
    return provider_variable(_PREFIX + name) or ""


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", _text(name))]
