"""onnxruntime's classes, and the small things that are done with them."""

import copy
from functools import cache, partial
from types import ModuleType
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state as native

from dynshape._runtime import fork
from dynshape._runtime.job import Placement, Run
from dynshape._runtime.values import FOREIGN_TYPES, is_foreign, to_numpy, to_ort_value
from dynshape._signals import ignoring

__all__ = ["InferenceSession", "native"]

CPU = "CPUExecutionProvider"
VERSION = tuple(map(int, native.get_version_string().split(".")[:2]))
DATA_FOLDER = "session.model_external_initializers_file_folder_path"

RUN_ERRORS: tuple[type[Exception], ...] = tuple(
    kind for kind in vars(native).values() if isinstance(kind, type) and issubclass(kind, Exception)
)
# While a session is made, C++ exceptions also arrive as Python's own.
LOAD_ERRORS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError, ValueError)
LOAD_OR_DISK_ERRORS: tuple[type[Exception], ...] = (*LOAD_ERRORS, OSError)

# Some providers crash when two sessions work at once, even if one is only being made or freed. And
# while a graph is captured, other work on its device would be recorded with it, or break it. So
# such providers take turns, in the whole process, by holding this lock.
TURN = fork.reentrant_lock()


class FreedInTurn:
    """An object that holds `TURN` while it frees its attributes, if it is `exclusive`."""

    exclusive = False

    def __del__(self) -> None:
        if self.exclusive:
            with TURN:
                vars(self).clear()


class InferenceSession(FreedInTurn, onnxruntime.InferenceSession):  # type: ignore[misc]
    """The class of dynshape's inner sessions. `dynshape.patch` leaves subclasses alone."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        with fork.postponed():
            super().__init__(*arguments, **keywords)
            fork.keep_in_child(self._sess)


def onnxruntime_module() -> ModuleType:
    module: ModuleType = onnxruntime
    return module


# The CPU's kernels for float16 in onnxruntime 1.23 on x86-64. Other builds have these and more.
_USUAL_HALF_KERNELS = {
    "": """Attention Cast Clip Compress Concat ConstantOfShape DequantizeLinear Expand
    Flatten Gather GatherElements GatherND Identity If IsInf IsNaN LayerNormalization Loop Max
    Min Mod Optional OptionalGetElement OptionalHasElement QuantizeLinear RMSNormalization
    RandomNormalLike RandomUniformLike Reshape ReverseSequence RotaryEmbedding Round Scan
    Scatter ScatterElements ScatterND SequenceAt SequenceConstruct Shape Shrink Sign
    SimplifiedLayerNormalization Slice Split SplitToSequence Squeeze Transpose Unsqueeze""",
    "com.microsoft": """ExpandDims GatherBlockQuantized GatherND GroupQueryAttention Inverse
    MatMulNBits QMoE RotaryEmbedding SkipLayerNormalization SkipSimplifiedLayerNormalization
    SparseAttention UnfoldTensor""",
}


@cache
def half_kernels() -> frozenset[tuple[str, str, int, int]]:
    """The domain, name, and first and last opset of each CPU kernel for float16 data."""
    plugins = {x.ep_name for x in native.get_ep_devices() if "library_path" in x.ep_metadata}
    vendors = {*native.get_available_providers()} - plugins - {CPU, "AzureExecutionProvider"}
    if vendors or not hasattr(native, "get_all_opkernel_def"):
        # Listing kernels starts every provider that is built in, and OpenVINO's then crashes.
        usual = _USUAL_HALF_KERNELS.items()
        return frozenset((domain, op, 0, 2**31) for domain, ops in usual for op in ops.split())
    return frozenset(
        (kernel.domain, kernel.op_name, *kernel.version_range)
        for kernel in native.get_all_opkernel_def()
        if kernel.provider == CPU
        for name, types in kernel.type_constraints.items()
        if "tensor(float16)" in types and (name == "T" or "T" not in kernel.type_constraints)
    )


def run_of(session: Any) -> Run:
    """The native `run` of a session, which it keeps alive. Its results are the caller's own."""
    run: Run = session._sess.run
    inputs = (*session.get_inputs(), *session.get_overridable_initializers())
    if any(each.type in FOREIGN_TYPES for each in (*inputs, *session.get_outputs())):
        run = partial(_run_with_foreign_types, session)
    echoed = {each.name for each in inputs} & {each.name for each in session.get_outputs()}
    if not echoed:
        return run

    def run_and_copy(names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        # Some versions return an input that is also an output as a view of the feed.
        results = zip(names, run(names, feeds, options), strict=True)
        return [copy.copy(value) if name in echoed else value for name, value in results]

    return run_and_copy


def _run_with_foreign_types(
    session: Any, names: list[str], feeds: dict[str, Any], options: Any
) -> list[Any]:
    if any(each.type in FOREIGN_TYPES and each.name in names for each in session.get_outputs()):
        values = {name: to_ort_value(array) for name, array in feeds.items()}
        return [
            to_numpy(each).copy() for each in session.run_with_ort_values(names, values, options)
        ]
    feeds = {name: to_ort_value(x) if is_foreign(x) else x for name, x in feeds.items()}
    return list(session._sess.run(names, feeds, options))


def placement_of(session: Any) -> Placement:
    """The names of the nodes that each provider took."""
    return {
        provider: tuple(node.name or node.op_type for node in nodes)
        for provider, nodes in assigned_nodes(session).items()
    }


def assigned_nodes(session: Any) -> dict[str, list[Any]]:
    """Which provider took which nodes. Empty if the session did not record it."""
    nodes: dict[str, list[Any]] = {}
    with ignoring(*LOAD_ERRORS):
        for part in (
            session._sess.get_provider_graph_assignment_info() if VERSION >= (1, 24) else []
        ):
            nodes.setdefault(part.ep_name, []).extend(part.get_nodes())
    return nodes


def quietly() -> Any:
    """Options for a run whose failure is expected, and reported by its caller."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = 4
    return options
