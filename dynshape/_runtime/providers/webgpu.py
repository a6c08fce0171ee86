"""WebGPU, on Vulkan, Direct3D or Metal."""

from dataclasses import replace

from dynshape._runtime.providers.spec import DIGITS, Capture, ProviderSpec

_BUILT_IN = ProviderSpec(
    "WebGpuExecutionProvider",
    "onnxruntime-webgpu",
    booleans=DIGITS,
    memory="webgpu",
    runs_in_place=True,
    exclusive=True,  # Its sessions share one command encoder, with no lock.
    capture=Capture("enableGraphCapture"),
)
SPECS = (
    _BUILT_IN,
    replace(_BUILT_IN, package="onnxruntime-ep-webgpu", module="onnxruntime_ep_webgpu"),
)
