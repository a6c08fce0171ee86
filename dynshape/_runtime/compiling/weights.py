"""Handing a derived graph to onnxruntime, with its weights."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from onnx import ModelProto

from dynshape._model import Model
from dynshape._runtime.job import Run
from dynshape._runtime.ort import (
    CPU,
    DATA_FOLDER,
    LOAD_ERRORS,
    LOAD_OR_DISK_ERRORS,
    InferenceSession,
    native,
    run_of,
)
from dynshape._signals import unless_signalled

# What can go wrong while a graph is written to a file, parsed again and loaded.
FILE_ERRORS: tuple[type[Exception], ...] = (*LOAD_OR_DISK_ERRORS, DecodeError)


def linked(model: Model, proto: ModelProto) -> tuple[bytes, dict[str, object]]:
    """The graph, and the session entries with which it finds the model's own data files."""
    graph, folder = model.link(proto)
    entries: dict[str, object] = {DATA_FOLDER: folder} if folder else {}
    if isinstance(model.source, str) and is_precompiled(proto):
        entries["ep.context_file_path"] = model.source  # Its compiled code lies beside it.
    return graph, entries


def context_entries(path: Path) -> dict[str, Any]:
    """The session entries that save an EPContext model at `path`, with its code beside it."""
    return {
        "ep.context_enable": 1,
        "ep.context_embed_mode": 0,
        "ep.context_file_path": path,
        # For the weights of nodes that stay on the CPU.
        "ep.context_model_external_initializers_file_name": path.with_suffix(".data").name,
    }


def is_precompiled(proto: ModelProto) -> bool:
    return any(node.op_type == "EPContext" for node in proto.graph.node)


def reference(model: Model, proto: ModelProto) -> Run:
    """Plain onnxruntime on the CPU, with default options."""
    graph, entries = linked(model, proto)
    options = native.SessionOptions()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in entries.items():
        options.add_session_config_entry(key, str(value))
    return run_of(InferenceSession(graph, options, [CPU], enable_fallback=0))


def evaluate(proto: ModelProto) -> Any:
    """The one output of a tiny model with no inputs, or None if onnxruntime cannot run it."""
    options = native.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = InferenceSession(proto.SerializeToString(), options, [CPU], enable_fallback=0)
        return session.run(None, {})[0]
    except unless_signalled(*LOAD_ERRORS):
        return None
