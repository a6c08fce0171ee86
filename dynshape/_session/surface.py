"""The rest of onnxruntime's session, in terms of `run` and of a source."""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cache, cached_property
from typing import Any, NoReturn, Protocol

from dynshape._errors import ConfigError
from dynshape._plan.plan import Interface, ModelMetadata, NodeArg
from dynshape._runtime import Job, idle_session, memory, onnxruntime_module, to_numpy, to_ort_value
from dynshape._serve.executor import Executor
from dynshape._serve.resources import Source
from dynshape._serve.work import Feeds
from dynshape._session.binding import IOBinding, run_bound

_ort: Any = onnxruntime_module()


class SessionSource(Source, Protocol):
    interface: Interface
    providers: list[str]
    provider_options: dict[str, Any]
    session_options: Any

    def link(self, jobs: list[Job]) -> None:
        """Compile these graphs into one binary, from which they are then loaded."""

    def configuration(self) -> dict[str, Any]:
        """The first four arguments of a session like this one, in a form that pickles."""


class Surface(_ort.InferenceSession):  # type: ignore[misc]
    """Derives from onnxruntime's class, as libraries check that, but inherits no behaviour."""

    _source: SessionSource
    _executor: Executor

    def run(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        raise NotImplementedError

    def run_with_ort_values(
        self,
        output_names: Iterable[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Like `run`, with OrtValues. They are copied through host memory."""
        feeds = {name: to_numpy(value) for name, value in input_dict_ort_values.items()}
        return [to_ort_value(array) for array in self.run(output_names, feeds, run_options)]

    def run_with_ortvaluevector(
        self,
        run_options: Any,
        feed_names: Sequence[str],
        feeds: Any,
        fetch_names: Sequence[str],
        fetches: Any,
        fetch_devices: Any,
    ) -> None:
        """The results are appended to `fetches`, in host memory."""
        given = {name: _ort.OrtValue(feeds[index]) for index, name in enumerate(feed_names)}
        for value in self.run_with_ort_values(fetch_names, given, run_options):
            fetches.push_back(value._get_c_value())

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: Any = None) -> None:
        """Like `run`, on what is bound. Buffers have real sizes, not a bucket's."""
        run_bound(self.run, iobinding, run_options)

    def get_inputs(self) -> list[NodeArg]:
        return self._source.interface.inputs

    def get_overridable_initializers(self) -> list[NodeArg]:
        return self._source.interface.overridable

    def get_outputs(self) -> list[NodeArg]:
        return self._source.interface.outputs

    def get_modelmeta(self) -> ModelMetadata:
        return deepcopy(self._source.interface.metadata)

    def get_providers(self) -> list[str]:
        return list(self._source.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._source.provider_options.items()}

    def get_session_options(self) -> Any:
        return self._source.session_options

    def get_input_memory_infos(self) -> list[Any]:
        """Requests are padded in host memory, so that is where they are best kept."""
        return self._sess.input_meminfos * len(self.get_inputs())  # type: ignore[no-any-return]

    def get_output_memory_infos(self) -> list[Any]:
        return self._sess.output_meminfos * len(self.get_outputs())  # type: ignore[no-any-return]

    def get_input_epdevices(self) -> list[Any]:
        return self._sess.input_epdevices * len(self.get_inputs())  # type: ignore[no-any-return]

    def get_provider_graph_assignment_info(self) -> list[Any]:
        """The assignment of the graph that ran last. `stats` has every graph's."""
        last = self._sessions()[:1]
        return [part for each in last for part in each.get_provider_graph_assignment_info()]

    def get_profiling_start_time_ns(self) -> int:
        return min((s.get_profiling_start_time_ns() for s in self._sessions()), default=0)

    def get_tuning_results(self) -> list[Any]:
        """Those of all the graphs that are loaded."""
        return [result for each in self._sessions() for result in each.get_tuning_results()]

    def set_tuning_results(self, results: Any, *, error_on_invalid: bool = False) -> None:
        self._executor.resources.pool.for_each(
            lambda s: s.set_tuning_results(results, error_on_invalid=error_on_invalid)
        )

    def set_ep_dynamic_options(self, options: Mapping[str, str]) -> None:
        """For the graphs that are loaded, and for those to come."""
        kept = dict(options)
        self._executor.resources.pool.for_each(lambda session: session.set_ep_dynamic_options(kept))

    def create_ortvalue_from_shape_and_type(self, *args: Any, **kwargs: Any) -> Any:
        return _ort.OrtValue.ortvalue_from_shape_and_type(*args, **kwargs)

    def release_captured_graph(self, graph_annotation_id: int = 0) -> None:
        """Does nothing: each bucket captures over buffers of its own, never a request's."""

    def disable_fallback(self) -> None:
        """Does nothing: a bucket that fails on its provider always raises."""

    def enable_fallback(self) -> NoReturn:
        _unsupported("enable_fallback", "List CPUExecutionProvider among the providers.")

    def set_providers(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("set_providers", "Create a new session with those providers.")

    def end_profiling(self) -> NoReturn:
        _unsupported("end_profiling", "Each bucket writes its own profile when the session closes.")

    def _sessions(self) -> list[Any]:
        """The onnxruntime sessions of the loaded graphs. The one that ran last comes first."""
        graphs = sorted(self._executor.resources.pool.graphs(), key=lambda graph: -graph.used)
        return [compiled.session for graph in graphs if (compiled := graph.compiled)]

    @cached_property
    def _sess(self) -> Any:
        """A stand-in for onnxruntime's inner session, which libraries read. It has other inputs."""
        return idle_session()


@cache
def divert_bindings() -> None:
    """Make `onnxruntime.IOBinding(session)` return our binding for a dynshape session."""
    memory.divert_bindings(lambda session: IOBinding if isinstance(session, Surface) else None)


def _unsupported(method: str, remedy: str) -> NoReturn:
    raise ConfigError(f"A dynshape session does not offer {method}. {remedy}")
