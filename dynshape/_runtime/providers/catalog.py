"""The providers that dynshape knows, by name."""

from dynshape._runtime.providers import cann, coreml, cpu, cuda, migraphx, openvino, qnn, tensorrt
from dynshape._runtime.providers.spec import ProviderSpec

_OTHERS = (
    ProviderSpec("AzureExecutionProvider", takes_nodes=False),
    ProviderSpec("DmlExecutionProvider", "onnxruntime-directml"),
)
_MODULES = (cann, coreml, cpu, cuda, migraphx, openvino, qnn, tensorrt)
BUILT_IN = {spec.name: spec for spec in (*(each.BUILT_IN for each in _MODULES), *_OTHERS)}
PLUGINS = {spec.name: spec for spec in (migraphx.PLUGIN, openvino.PLUGIN, qnn.PLUGIN)}
UNKNOWN = ProviderSpec("", refused=("enable_cuda_graph", "enableGraphCapture"))
