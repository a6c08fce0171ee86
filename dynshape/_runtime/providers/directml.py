"""Microsoft's DirectML."""

from dynshape._runtime.providers.spec import WORDS, Capture, ProviderSpec, names

SPECS = (
    ProviderSpec(
        "DmlExecutionProvider",
        "onnxruntime-directml",
        booleans=WORDS,
        flags=names("disable_metacommands"),
        memory="dml",
        capture=Capture(entry="ep.dml.enable_graph_capture"),
    ),
)
