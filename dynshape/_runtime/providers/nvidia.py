"""NVIDIA's CUDA, TensorRT, and TensorRT for RTX."""

from dataclasses import replace

from dynshape._runtime.providers.spec import (
    DIGITS,
    WORDS,
    Capture,
    FolderOption,
    Form,
    ProviderSpec,
    any_on,
    names,
)

_FLAGS = """bf16_enable build_heuristics_enable context_memory_sharing_enable cuda_graph_enable
    detailed_build_log dla_enable dump_ep_context_model dump_subgraphs engine_cache_enable
    engine_decryption_enable engine_hw_compatible force_sequential_engine_build force_timing_cache
    fp16_enable int8_enable int8_use_native_calibration_table layer_norm_fp32_fallback
    sparsity_enable timing_cache_enable weight_stripped_engine_enable"""

_VARIABLES = """BF16_ENABLE BUILDER_OPTIMIZATION_LEVEL DLA_ENABLE FP16_ENABLE INT8_ENABLE
    INT8_CALIBRATION_TABLE_NAME LAYER_NORM_FP32_FALLBACK SPARSITY_ENABLE"""
_STREAM = names("has_user_compute_stream user_compute_stream")  # An address, new in each process.

_CUDA = ProviderSpec(
    "CUDAExecutionProvider",
    "onnxruntime-gpu",
    booleans=DIGITS,
    memory="cuda",
    run_time=_STREAM | names("arena_extend_strategy enable_cuda_graph gpu_mem_limit"),
    defaults={"device_id": "0"},
    runs_in_place=True,
    capture=Capture("enable_cuda_graph", one_thread=True),
)
_CLASSIC = ProviderSpec(
    "TensorrtExecutionProvider",
    "onnxruntime-gpu",
    booleans=WORDS,
    flags=frozenset(f"trt_{name}" for name in _FLAGS.split()),
    run_time=_STREAM | names("trt_cuda_graph_enable trt_detailed_build_log"),
    defaults={"device_id": "0"} | {f"trt_{name}": "False" for name in _FLAGS.split()},
    variables=tuple(f"ORT_TENSORRT_{name}" for name in _VARIABLES.split()),
    calibration=("trt_int8_calibration_table_name", "ORT_TENSORRT_INT8_CALIBRATION_TABLE_NAME"),
    table_folders=("trt_engine_cache_path", "ORT_TENSORRT_CACHE_PATH"),
    in_halves=any_on("trt_fp16_enable", "ORT_TENSORRT_FP16_ENABLE"),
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
    run_time=_STREAM | names("enable_cuda_graph"),
    defaults={"device_id": "0"},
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
