"""Huawei's CANN."""

from dynshape._runtime.providers.spec import ProviderSpec

BUILT_IN = ProviderSpec("CANNExecutionProvider", "onnxruntime-cann", litter=("dump_om_model",))
