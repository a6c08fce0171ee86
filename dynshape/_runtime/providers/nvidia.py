"""NVIDIA's CUDA, TensorRT, and TensorRT for RTX."""

from dataclasses import replace

from dynshape._runtime.providers.spec import (
    DIGITS,
    WORDS,
    Capture,
    FolderOption,
    Form,
    ProviderSpec,
)

_FLAGS = """bf16_enable build_heuristics_enable context_memory_sharing_enable cuda_graph_enable
    detailed_build_log dla_enable dump_ep_context_model dump_subgraphs engine_cache_enable
    engine_decryption_enable engine_hw_compatible force_sequential_engine_build force_timing_cache
    fp16_enable int8_enable int8_use_native_calibration_table layer_norm_fp32_fallback
    sparsity_enable timing_cache_enable weight_stripped_engine_enable"""

_CUDA = ProviderSpec(
    "CUDAExecutionProvider",
    "onnxruntime-gpu",
    booleans=DIGITS,
    memory="cuda",
    runs_in_place=True,
    capture=Capture("enable_cuda_graph", one_thread=True),
)
_CLASSIC = ProviderSpec(
    "TensorrtExecutionProvider",
    "onnxruntime-gpu",
    booleans=WORDS,
    flags=frozenset(f"trt_{name}" for name in _FLAGS.split()),
    own_cache=FolderOption(
        "trt_engine_cache_path", "trt_engine_cache_enable", ("trt_int8_calibration_table_name",)
    ),
    memory="cuda",
    memory_of=_CUDA.name,
    capture=Capture(
        "trt_cuda_graph_enable", None, "ORT_TENSORRT_CUDA_GRAPH_ENABLE", one_thread=True
    ),
)
# Its graph capture is on by default, and works with plain feeds.
_RTX = ProviderSpec(
    "NvTensorRTRTXExecutionProvider",
    "onnxruntime-trt-rtx",
    booleans=DIGITS,
    form=Form.CONTEXT,
    own_cache=FolderOption("nv_runtime_cache_path"),
)
SPECS = (
    _CUDA,
    _CLASSIC,
    _RTX,
    replace(
        _RTX, package="onnxruntime-ep-nv-tensorrt-rtx", module="onnxruntime_ep_nv_tensorrt_rtx"
    ),
)
