"""NVIDIA's CUDA."""

from dynshape._runtime.providers.spec import ProviderSpec

BUILT_IN = ProviderSpec("CUDAExecutionProvider", "onnxruntime-gpu", refused=("enable_cuda_graph",))
