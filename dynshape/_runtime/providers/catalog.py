"""The providers that dynshape knows, by name."""

from dynshape._runtime.providers import (
    acl,
    cann,
    coreml,
    cpu,
    cuda,
    directml,
    migraphx,
    nnapi,
    openvino,
    qnn,
    tensorrt,
    vitisai,
    webgpu,
)
from dynshape._runtime.providers.spec import ProviderSpec

_MODULES = (
    acl,
    cann,
    coreml,
    cpu,
    cuda,
    directml,
    migraphx,
    nnapi,
    openvino,
    qnn,
    tensorrt,
    vitisai,
    webgpu,
)
_SPECS: list[ProviderSpec] = [spec for module in _MODULES for spec in module.SPECS]
BUILT_IN = {spec.name: spec for spec in _SPECS if not spec.module}
PLUGINS = {spec.name: spec for spec in _SPECS if spec.module}
UNKNOWN = ProviderSpec("", refused=("enable_cuda_graph", "enableGraphCapture"))
