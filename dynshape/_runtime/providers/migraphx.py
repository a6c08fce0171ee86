"""AMD's MIGraphX. It pads by itself, and reads the same variables as dynshape does."""

from dataclasses import replace

from onnx import ModelProto

from dynshape._config.buckets import Fixed
from dynshape._config.settings import Environment, Source
from dynshape._errors import ProviderError
from dynshape._runtime.providers.spec import FolderOption, ProviderSpec

_COMPILE_VARIABLES = """BF16_ENABLE COMPUTE_MODE EXHAUSTIVE_TUNE FP16_ENABLE FP8_ENABLE
    INT8_CALIBRATION_TABLE_NAME INT8_ENABLE INT8_USE_NATIVE_CALIBRATION_TABLE MLSS_USE_SPECIFIC_OPS
    MODEL_ARCH"""
_PADDING_OPTIONS = """compile_batches max_dynamic_batch migraphx_compile_batches
    migraphx_max_dynamic_batch static_pad_inputs static_pad_outputs static_pad_seq
    static_pad_seq_len"""
_CALIBRATION_TABLE = ("int8_calibration_table_name", "migraphx_int8_calibration_table_name")


def _refuse_second_padding(graph: ModelProto) -> None:
    """Raise if the variables would make MIGraphX pad this static graph's inputs again.

    No option overrides them. Buckets that come from the variables themselves always pass.
    """
    sizes = {
        f"{value.name}:{axis}": dim.dim_value
        for value in graph.graph.input
        for axis, dim in enumerate(value.type.tensor_type.shape.dim)
    }
    batch = next(iter(sizes.values()), 0)
    for setting in Environment.read().settings:
        if setting.source is Source.MIGRAPHX and isinstance(setting.buckets, Fixed):
            targets = setting.buckets.sizes
            pads_batch = setting.optional and 0 < batch < max(targets) and batch not in targets
            if pads_batch or 1 < sizes.get(str(setting.key), 0) < max(targets):
                raise ProviderError(
                    f"MIGraphX would pad it a second time, and not exactly, because of "
                    f"{setting.where}. Unset that, or use only the bucket sizes that it names."
                )


BUILT_IN = ProviderSpec(
    "MIGraphXExecutionProvider",
    "onnxruntime-migraphx",
    own_cache=FolderOption("migraphx_model_cache_dir"),
    variables=tuple(f"ORT_MIGRAPHX_{name}" for name in _COMPILE_VARIABLES.split()),
    cache_variables=("ORT_MIGRAPHX_CACHE_DIR", "ORT_MIGRAPHX_MODEL_CACHE_PATH"),
    dropped=tuple(_PADDING_OPTIONS.split()),
    check_graph=_refuse_second_padding,
)
PLUGIN = replace(
    BUILT_IN,
    package="onnxruntime-ep-migraphx",
    module="onnxruntime_ep_migraphx",
    own_cache=FolderOption("cache_dir", files=_CALIBRATION_TABLE),
)
