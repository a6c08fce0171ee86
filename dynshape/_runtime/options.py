"""The user's SessionOptions, which onnxruntime can neither copy, list nor pickle."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from dynshape._errors import ConfigError
from dynshape._runtime import fork, probes
from dynshape._runtime.ort import DATA_FOLDER, LOAD_ERRORS, TURN, InferenceSession, native
from dynshape._signals import ignoring, unless_signalled

NO_CPU = "session.disable_cpu_ep_fallback"
NO_OPTIMIZERS = "optimization.disable_specified_optimizers"

# What changes the compiled code, and so belongs in a cache key.
_COMPILE_FIELDS = ("execution_order", "graph_optimization_level", "use_deterministic_compute")
_COMPILE_ENTRIES = (
    "ep.context_node_name_prefix",
    "mlas.disable_kleidiai",
    "mlas.enable_gemm_fastmath_arm64_bfloat16",
    "mlas.qnbit.force_fp32",
    "mlas.use_lut_gemm",
    "optimization.constant_folding_max_output_size_in_bytes",
    NO_OPTIMIZERS,
    "optimization.enable_cast_chain_elimination",
    "optimization.enable_gelu_approximation",
    "optimization.minimal_build_optimizations",
    "session.disable_aot_function_inlining",
    "session.disable_double_qdq_remover",
    "session.disable_prepacking",
    "session.disable_qdq_constant_folding",
    "session.disable_quant_qdq",
    "session.enable_dq_matmulnbits_fusion",
    "session.enable_quant_qdq_cleanup",
    "session.graph_optimizations_loop_level",
    "session.layer_assignment_settings",
    "session.name_based_layer_assignment",
    "session.node_partition_config_file",
    "session.qdq_matmulnbits_accuracy_level",
    "session.qdq_matmulnbits_block_size",
    "session.qdqisint8allowed",
    "session.resource_cuda_partitioning_settings",
    "session.set_denormal_as_zero",
    "session.x64quantprecision",
)
# Those entries are off by default, except these. A platform decides qdqisint8allowed.
_DEFAULTS = {
    "optimization.constant_folding_max_output_size_in_bytes": "",
    "ep.context_node_name_prefix": "",
    "session.graph_optimizations_loop_level": "1",
    "session.qdq_matmulnbits_accuracy_level": "4",
    "session.qdqisint8allowed": "",
}
# What only changes how that code runs.
_RUN_FIELDS = (
    "enable_cpu_mem_arena",
    "enable_mem_pattern",
    "enable_mem_reuse",
    "enable_profiling",
    "execution_mode",
    "inter_op_num_threads",
    "intra_op_num_threads",
    "log_severity_level",
    "log_verbosity_level",
    "logid",
    "profile_file_prefix",
    "use_per_session_threads",
)
_RUN_ENTRIES = (
    DATA_FOLDER,
    NO_CPU,  # Code with nodes on the CPU does not load under it, and is then compiled again.
    "session.allow_released_opsets_only",
    "session.disable_model_compile",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.inter_op.allow_spinning",
    "session.inter_op.spin_backoff_max",
    "session.inter_op.spin_duration_us",
    "session.intra_op.allow_spinning",
    "session.intra_op.spin_backoff_max",
    "session.intra_op.spin_duration_us",
    "session.intra_op_thread_affinities",
    "session.prepack.enable_parallel",
    "session.strict_shape_type_inference",
    "session.use_device_allocator_for_initializers",
    "session.use_env_allocators",
)

_EMPTY_MODEL = probes.no_node()
# A throwaway session must write no files. Nor may it start threads: a copy keeps it alive.
_THROWAWAY = {
    "enable_profiling": False,
    "optimized_model_filepath": "",
    "inter_op_num_threads": 1,
    "intra_op_num_threads": 1,
}
_borrowing = fork.lock()


@dataclass(frozen=True)
class Snapshot:
    """What can be read from a SessionOptions. It pickles, and a call makes new options."""

    fields: dict[str, Any]
    entries: dict[str, str]

    @classmethod
    def of(cls, options: Any) -> "Snapshot":
        fields = (*_COMPILE_FIELDS, *_RUN_FIELDS)
        entries = {key: entry(options, key) for key in (*_COMPILE_ENTRIES, *_RUN_ENTRIES)}
        return cls(
            {name: getattr(options, name) for name in fields if hasattr(options, name)},
            {key: value for key, value in entries.items() if value is not None},
        )

    @classmethod
    def with_identity(cls, identity: Mapping[str, str]) -> "Snapshot | None":
        """Options with this `identity`, less any that names a file. None for the default ones."""
        default = cls.of(native.SessionOptions())
        if identity == default.identity():
            return None
        fields = dict(default.fields)
        for name in _COMPILE_FIELDS:  # Each is a boolean or an enumeration.
            kind = type(default.fields[name])
            choices = (False, True) if kind is bool else kind.__members__.values()
            fields[name] = {str(each): each for each in choices}[identity[name]]
        keys = (key for key in _COMPILE_ENTRIES if key in identity and not key.endswith("_file"))
        return cls(fields, {key: identity[key] for key in keys})

    def __call__(self) -> Any:
        options = native.SessionOptions()
        _set_fields(options, self.fields)
        for key, value in self.entries.items():
            options.add_session_config_entry(key, value)
        return options

    def identity(self) -> dict[str, str]:
        """The settings that change what is compiled."""
        fields = {name: str(self.fields[name]) for name in _COMPILE_FIELDS if name in self.fields}
        return fields | {
            key: value
            for key, value in self.entries.items()
            if key in _COMPILE_ENTRIES and value not in ("", _DEFAULTS.get(key, "0"))
        }


def entry(options: Any, key: str) -> str | None:
    with ignoring(RuntimeError):
        return str(options.get_session_config_entry(key))
    return None


def set_entry(options: Any, key: str, value: object) -> None:
    if entry(options, key) != str(value):  # onnxruntime logs a warning for each key set twice.
        options.add_session_config_entry(key, str(value))


def copy_options(options: Any) -> Any:
    """An independent copy, less custom operator libraries and providers added by device."""
    session = _throwaway(
        options, lambda: native.InferenceSession(options, _EMPTY_MODEL, False, False)
    )
    copy = session.session_options
    with _borrowing:
        original = {name: getattr(options, name) for name in _THROWAWAY}
    _set_fields(copy, original | {"optimized_model_filepath": ""})
    return copy


def providers_in(options: Any) -> dict[str, dict[str, str]]:
    """The providers that were added to `options`, in order, each with its own options."""
    with TURN:
        session = _throwaway(
            options, lambda: InferenceSession(_EMPTY_MODEL, options, enable_fallback=0)
        )
    session.exclusive = True
    return {name: session.get_provider_options().get(name, {}) for name in session.get_providers()}


def _throwaway(options: Any, make: Callable[[], Any]) -> Any:
    """The session that `make` returns while the user's options are set to do no harm."""
    with fork.postponed(), _borrowing:
        original = {name: getattr(options, name) for name in _THROWAWAY}
        try:
            _set_fields(options, _THROWAWAY)
            session = make()
            _set_fields(options, original)
        except unless_signalled(*LOAD_ERRORS) as error:
            raise ConfigError(f"onnxruntime rejects sess_options: {error}") from error
        finally:
            _set_fields(options, original)  # Once more, in case Ctrl-C cut the first time short.
    return session


def _set_fields(options: Any, fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        setattr(options, name, value)


def idle_session() -> Any:
    """A native session that has none of any model's inputs, so that any real use of it fails."""
    options = native.SessionOptions()
    options.intra_op_num_threads = 1
    return InferenceSession(
        _EMPTY_MODEL, options, ["CPUExecutionProvider"], enable_fallback=0
    )._sess
