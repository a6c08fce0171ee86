"""NVIDIA's CUDA."""

from dynshape._runtime.providers.spec import DIGITS, Capture, ProviderSpec

BUILT_IN = ProviderSpec(
    "CUDAExecutionProvider",
    "onnxruntime-gpu",
    booleans=DIGITS,
    memory="cuda",
    runs_in_place=True,
    capture=Capture("enable_cuda_graph", one_thread=True),
)
SPECS = (BUILT_IN,)
