"""Weights that the user's SessionOptions replace. Rules read weights, so they go into the model.

onnxruntime cannot list them, but it hands them to any model that has weights of those names.
"""

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, helper, numpy_helper

from dynshape._errors import ConfigError
from dynshape._model import Model, load_model
from dynshape._model.external import is_external
from dynshape._model.model import copy_of
from dynshape._model.traverse import all_nodes, subgraphs
from dynshape._runtime.compiling.weights import FILE_ERRORS
from dynshape._runtime.options import NO_CPU, Snapshot, copy_options, entry, set_entry
from dynshape._runtime.ort import (
    CPU,
    DATA_FOLDER,
    LOAD_ERRORS,
    InferenceSession,
    native,
)
from dynshape._runtime.values import to_numpy
from dynshape._signals import unless_signalled

ModelLike = str | os.PathLike[str] | bytes | ModelProto

_UNREPLACED = TensorProto(name="no weight has this name", data_type=TensorProto.FLOAT, dims=[0])


def load_as_configured(source: ModelLike, sess_options: Any) -> tuple[Model, Any]:
    """The model that these options make of `source`, and the options to compile it with."""
    options = sess_options() if callable(sess_options) else sess_options
    if not isinstance(options, native.SessionOptions):
        return load_model(source), sess_options
    folder = entry(options, DATA_FOLDER)
    try:
        _fetch([_UNREPLACED], options)
    except unless_signalled(*LOAD_ERRORS) as error:
        if "initializer" not in str(error):
            raise ConfigError(f"onnxruntime rejects sess_options: {error}") from error
        # Only `add_external_initializers` fails for a missing name. It would fail for each bucket
        # too, so put those weights into the model, and use options without them.
        return load_model(_with_external(source, options, folder)), Snapshot.of(options)()
    return _with_added(load_model(source, folder), options), sess_options


def _with_added(model: Model, options: Any) -> Model:
    own = _initializers(model.proto)
    changed = _fetch(
        [TensorProto(name=t.name, data_type=t.data_type, dims=[0]) for t in own], options
    )

    for name in changed.keys() & {tensor.name for tensor in model.proto.graph.initializer}:
        if np.array_equal(changed[name], model.array(name)):  # It only shares memory.
            del changed[name]
    if not changed:
        return model
    if options.graph_optimization_level != native.GraphOptimizationLevel.ORT_DISABLE_ALL:
        _refuse_folding(model.proto, changed.keys())
    proto = copy_of(model.proto)
    _replace(_initializers(proto), changed)
    return load_model(model.serialize(proto))


def _refuse_folding(proto: ModelProto, changed: Collection[str]) -> None:
    constants = {"", *(tensor.name for tensor in _initializers(proto))}
    for node in all_nodes(proto.graph.node):
        if constants.issuperset(node.input):
            constants.update(node.output)
            for name in (name for name in node.input if name in changed):
                raise ConfigError(
                    f"sess_options replaces the weight {name!r}, but onnxruntime may compute its "
                    f"{node.op_type} node in advance, from the old value. Save the new value in "
                    "the model, or set graph_optimization_level to ORT_DISABLE_ALL."
                )


def _with_external(source: ModelLike, options: Any, folder: str | None) -> ModelProto:
    """The model, with the external weights that the options hold. Their files need not exist."""
    try:
        if isinstance(source, str | os.PathLike):
            proto, folder = onnx.load(source, load_external_data=False), str(Path(source).parent)
        else:
            proto = onnx.load_from_string(source) if isinstance(source, bytes) else copy_of(source)
        external = [tensor for tensor in proto.graph.initializer if is_external(tensor)]
        _replace(external, _fetch([*external, _UNREPLACED], options, folder))
    except unless_signalled(*FILE_ERRORS) as error:
        raise ConfigError(f"The external initializers do not fit the model: {error}") from error
    return proto


def _initializers(proto: ModelProto) -> list[TensorProto]:
    bodies = (body for node in all_nodes(proto.graph.node) for body in subgraphs(node))
    return [tensor for graph in (proto.graph, *bodies) for tensor in graph.initializer]


def _replace(tensors: Iterable[TensorProto], arrays: dict[str, NDArray[Any]]) -> None:
    for tensor in tensors:
        if tensor.name in arrays:
            tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))


def _fetch(
    tensors: Iterable[TensorProto], options: Any, folder: str | None = None
) -> dict[str, NDArray[Any]]:
    """What a session with these options holds for each of these initializers."""
    own = {t.name: t for t in tensors if t.data_type != TensorProto.STRING}
    if not own:
        return {}
    outputs = [helper.make_tensor_value_info(n, t.data_type, None) for n, t in own.items()]
    graph = helper.make_graph([], "weights", [], outputs, list(own.values()))
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])
    options = copy_options(options)
    options.graph_optimization_level = native.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_profiling, options.optimized_model_filepath = False, ""
    entries = {NO_CPU: 0, "ep.context_enable": 0, "session.intra_op_thread_affinities": ""}
    for key, value in (entries | {DATA_FOLDER: folder or ""}).items():
        if value or entry(options, key):
            set_entry(options, key, value)
    session = InferenceSession(model.SerializeToString(), options, [CPU], enable_fallback=0)
    values = zip(own, session.run_with_ort_values(list(own), {}), strict=True)
    return {name: to_numpy(x).copy() for name, x in values if x.shape() != [0]}
