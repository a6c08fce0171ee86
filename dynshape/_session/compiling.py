"""The source of a session that has its model, and compiles graphs as it needs them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from dynshape._compile.compiler import Compiler
from dynshape._compile.passes import Graph
from dynshape._compile.passes.signature import interface_of
from dynshape._config.buckets import Fixed
from dynshape._config.policy import Policy
from dynshape._config.settings import Setting, SettingSource
from dynshape._config.target import ANY_PROVIDER, Release, Target
from dynshape._model import Model
from dynshape._runtime import VERSION, Compiled, Job, Run, fork
from dynshape._runtime.compiling import Backend, evaluate, load_as_configured, lora
from dynshape._runtime.values import element_type
from dynshape._session.examiner import CpuExaminer

_ADAPTERS = "adapters"  # The key of the graph that shows the weights of LoRA adapters.


def graph_of(model: Model, target: Target = ANY_PROVIDER) -> Graph:
    """Gives the compiler, which knows nothing of onnxruntime, a way to evaluate constants."""
    return Graph(model, evaluate, replace(target, release=Release(VERSION)))


class ModelSource:
    def __init__(self, model: Model, backend: Backend, policy: Policy) -> None:
        self.model, self.backend = model, backend
        self.interface = interface_of(model.proto, backend.inspected())
        self.policy = _with_overrides(policy, backend.overrides)
        self.providers = backend.providers
        self.provider_options: dict[str, Any] = backend.provider_options
        self.session_options = backend.session_options
        self.allows_cpu = backend.allows_cpu
        self.keeps_graphs = backend.cache_dir is not None
        self.threads: int = backend.session_options.intra_op_num_threads
        self.keeps_memory: bool = backend.session_options.enable_cpu_mem_arena
        policy, archive = replace(self.policy, allows_cpu=backend.allows_cpu), backend.archive
        target = backend.target
        target = target if backend.allows_cpu else replace(target, static_operators=None)
        self.compiler = Compiler(graph_of(model, target), policy, archive)
        self.plan, self.extend = self.compiler.plan, self.compiler.extend
        # Plain padding is not meant to give the model's answer.
        checks = policy.check and policy.padding != "plain" and not backend.is_cpu
        self.examiner = CpuExaminer(self.compiler, backend) if checks else None
        self._on_cpu: dict[str, Run] = {}
        self._lock = fork.lock()

    @classmethod
    def open(
        cls,
        path_or_bytes: Any,
        sess_options: Any,
        providers: Any,
        provider_options: Any,
        policy: Policy,
        **storage: Any,
    ) -> Self:
        model, sess_options = load_as_configured(path_or_bytes, sess_options)
        return cls(
            model, Backend(model, sess_options, providers, provider_options, **storage), policy
        )

    def job(self, key: str, label: str, bucket: Mapping[str, int]) -> Job:
        build = partial(self.compiler.static_graph, key, bucket)
        return Job(label, f"{key} {list(bucket.values())}", build, key, bucket)

    def compile(self, job: Job) -> Compiled:
        compiled = self.backend.compile(job)
        if proto := self.compiler.size_graph(job.family, job.sizes):
            compiled = replace(compiled, size_graph=self.backend.size_graph(proto))
        return compiled if self.examiner else replace(compiled, verdict=None)

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        self.backend.warn_of_cpu_nodes(job, compiled)

    def stored(self, key: str) -> list[tuple[Mapping[str, int], float]]:
        return self.backend.stored(key)

    def is_stored(self, job: Job) -> bool:
        return self.backend.is_stored(job)

    def link(self, jobs: list[Job]) -> None:
        self.backend.link(jobs)

    def zeros(self, shape: tuple[int, ...], dtype: Any) -> Any:
        return self.backend.zeros(shape, dtype)

    def on_cpu(self, key: str) -> Run:
        return partial(self._run_on_cpu, key)

    def adapted(self, options: Any) -> tuple[dict[str, Any], Any] | None:
        names = list(self._overridable)
        echoed = zip(names, self._run_on_cpu(_ADAPTERS, names, {}, options), strict=True)
        weights = {name: x for name, x in echoed if lora.is_set(x)}
        return (weights, lora.without_adapters(options)) if weights else None

    def configuration(self) -> dict[str, Any]:
        return {"path_or_bytes": self.model.source, **self.backend.configuration()}

    def close(self) -> None:
        self._on_cpu.clear()
        self.backend.close()
        self.model.close()

    @property
    def _overridable(self) -> dict[str, int]:
        """The element type of each initializer that a request may replace."""
        inputs = self.plan.signature.overridable.items()
        return {name: number for name, x in inputs if (number := element_type(x.dtype))}

    def _run_on_cpu(self, key: str, names: list[str], feeds: Any, options: Any) -> list[Any]:
        """A session is made on first use, since it takes time and memory of its own."""
        if key not in self._on_cpu:
            with self._lock:
                if key not in self._on_cpu:
                    self._on_cpu[key] = self.backend.on_cpu(
                        lora.echo_model(self._overridable)
                        if key == _ADAPTERS
                        else self.compiler.dynamic_graph(key)
                    )
        return self._on_cpu[key](names, feeds, options)


def _with_overrides(policy: Policy, overrides: Mapping[str, int]) -> Policy:
    """A free-dimension override in the session options is the one bucket of its dim."""
    settings = (
        Setting(axis, Fixed((size,)), SettingSource.SESSION_OPTIONS, f"the override of {axis}")
        for axis, size in overrides.items()
    )
    return replace(policy, settings=(*policy.settings, *settings))
