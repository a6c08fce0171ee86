"""NVIDIA's TensorRT."""

from dynshape._runtime.providers.spec import FolderOption, ProviderSpec

BUILT_IN = ProviderSpec(
    "TensorrtExecutionProvider",
    "onnxruntime-gpu",
    own_cache=FolderOption(
        "trt_engine_cache_path", "trt_engine_cache_enable", ("trt_int8_calibration_table_name",)
    ),
    refused=("trt_cuda_graph_enable",),
)
