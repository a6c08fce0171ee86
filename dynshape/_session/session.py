"""The public session."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NoReturn, Self

from numpy.random import default_rng

from dynshape._config.settings import Environment, Setting, from_argument
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError
from dynshape._plan import Plan, Policy
from dynshape._plan.samples import completed, sample_feeds
from dynshape._runtime import (
    Backend,
    idle_session,
    load_as_configured,
    onnxruntime_module,
    to_numpy,
    to_ort_value,
)
from dynshape._serve.feeds import checked
from dynshape._serve.router import Routing
from dynshape._serve.routes import Feeds
from dynshape._serve.stats import Stats
from dynshape._serve.warmup import warm
from dynshape._session.dispatch import Dispatcher
from dynshape._session.engine import DynamicEngine, Engine
from dynshape._session.metadata import ModelMetadata, NodeArg
from dynshape._session.stream import Stream
from dynshape._session.workers import Workers

_MOST_MERGED_CALLS = 64

_Theirs: Any = onnxruntime_module().InferenceSession


class InferenceSession(_Theirs):  # type: ignore[misc]
    """Runs a variable-shape ONNX model in a few static shapes, with the unpadded model's answers.

    The first four parameters are onnxruntime's. docs/settings.md explains the others.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        dims: Mapping[Any, Any] | str | None = None,
        padding: str = "exact",
        pad_values: Mapping[str, Any] | None = None,
        overflow: str = "split",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_max_bytes: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
        max_loaded: int | None = None,
        merge: bool = False,
        state: Mapping[str, str] | str | None = None,
    ) -> None:
        environment = Environment.read()
        settings = self._settings((*from_argument(dims), *environment.settings))
        self._begin(
            path_or_bytes,
            sess_options,
            providers,
            provider_options,
            Policy(
                settings,
                padding,
                overflow,
                pad_values or {},
                max_loaded,
                merge=merge,
                state=self._state(StateNames.of(state)),
            ),
            cache_dir=environment.cache_dir if cache_dir is None else cache_dir,
            dump_dir=environment.dump_dir if dump_dir is None else dump_dir,
            cache_max_bytes=cache_max_bytes,
        )

    def run(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> list[Any]:
        """What onnxruntime returns for this request unpadded. Safe to call from many threads."""
        return self._dispatcher.run(output_names, input_feed, run_options)

    def run_many(
        self,
        output_names: Iterable[str] | None,
        input_feeds: Iterable[Feeds],
        run_options: Any = None,
    ) -> list[list[Any]]:
        """What `run` returns for each request, in order. An error names its request's index."""
        return self._dispatcher.run_many(output_names, input_feeds, run_options)

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, then call `callback(results, user_data, error)`."""
        feeds, _ = checked(self._dispatcher.open_engine().signature, input_feed)

        def work() -> None:
            try:
                results, failure = self.run(output_names, feeds, run_options), ""
            except Exception as error:
                results, failure = [], str(error)
            callback(results, user_data, failure)

        self._workers.submit(work)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Like `run`, with OrtValues. They are copied through host memory."""
        feeds = {name: to_numpy(value) for name, value in input_dict_ort_values.items()}
        return [to_ort_value(array) for array in self.run(output_names, feeds, run_options)]

    def stream(self, initial: Feeds | None = None) -> Stream:
        """A sequence of requests that keeps the model's state. `initial` is what it starts from."""
        if (state := self._dispatcher.open_engine().state) is None:
            raise ConfigError(
                "This session has no state to stream. Name it when you create the session, as in "
                "state={'past_key_values.*': 'present.*'}. 'auto' knows only the usual names."
            )
        return Stream(self.run, state, [each.name for each in self.get_outputs()], initial)

    def warmup(
        self, *, background: bool = False, run: bool = True, progress: bool = False
    ) -> threading.Thread | None:
        """Compile every bucket, largest first, and unless `run` is false, run each once.

        In the background, requests use the best bucket that is ready, and the thread is returned.
        """
        engine = self._dispatcher.open_engine()
        if background:  # The thread holds on to this session, which would close if it were dropped.
            return engine.warm_in_background(run, progress, lambda: not self._dispatcher.closed)
        engine.warm(run, progress)
        return None

    def stats(self) -> Stats:
        return Stats._of(self._dispatcher.runs, self._engine.counts, self._engine.buckets())

    def save_traffic(self, path: str | os.PathLike[str]) -> None:
        """Write the sizes of the requests so far as CSV, for `dynshape tune`."""
        self._dispatcher.traffic.save(path)

    def close(self) -> None:
        """Free the buckets. Runs in progress finish; later ones raise."""
        self._workers.close()
        self._dispatcher.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], "InferenceSession"], tuple[()]]:
        return partial(
            InferenceSession._restored, **self._engine.configuration(), **self._keywords
        ), ()

    def get_inputs(self) -> list[NodeArg]:
        inputs = self._engine.signature.inputs
        return [NodeArg.of(each) for each in self._engine.proto.graph.input if each.name in inputs]

    def get_overridable_initializers(self) -> list[NodeArg]:
        stored = self._engine.signature.overridable
        return [NodeArg.of(each) for each in self._engine.proto.graph.input if each.name in stored]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(each) for each in self._engine.proto.graph.output]

    def get_modelmeta(self) -> ModelMetadata:
        return ModelMetadata.of(self._engine.proto)

    def get_providers(self) -> list[str]:
        return list(self._engine.providers)

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {name: dict(options) for name, options in self._engine.provider_options.items()}

    def get_session_options(self) -> Any:
        return self._engine.session_options

    def disable_fallback(self) -> None:
        """Does nothing: a bucket that fails on its provider always raises."""

    def enable_fallback(self) -> NoReturn:
        _unsupported("enable_fallback", "List CPUExecutionProvider among the providers.")

    def set_providers(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("set_providers", "Create a new session with those providers.")

    def io_binding(self) -> NoReturn:
        _unsupported("io_binding", "A binding belongs to one static shape. Use `run`.")

    def run_with_iobinding(self, *args: Any, **kwargs: Any) -> NoReturn:
        _unsupported("run_with_iobinding", "A binding belongs to one static shape. Use `run`.")

    def end_profiling(self) -> NoReturn:
        _unsupported("end_profiling", "Each bucket writes its own profile when the session closes.")

    def _settings(self, settings: tuple[Setting, ...]) -> tuple[Setting, ...]:
        return settings

    def _state(self, names: StateNames) -> StateNames:
        return names

    @classmethod
    def _restored(cls, **arguments: Any) -> Self:
        """The environment was read when the original was made, and is not read again."""
        session = cls.__new__(cls)
        session._begin(**arguments)
        return session

    def _begin(
        self,
        path_or_bytes: Any,
        sess_options: Any,
        providers: Any,
        provider_options: Any,
        policy: Policy,
        **storage: Any,
    ) -> None:
        model, sess_options = load_as_configured(path_or_bytes, sess_options)
        backend = Backend(model, sess_options, providers, provider_options, **storage)
        self._attach(DynamicEngine(model, backend, policy))
        if policy.merge:  # Only calls that have a thread can wait together, and so share a run.
            self._workers.most = _MOST_MERGED_CALLS
        # Libraries such as Optimum read these two of onnxruntime's session.
        self._model_path = model.source if isinstance(model.source, str) else None
        self._model_bytes = model.source if isinstance(model.source, bytes) else None
        self._keywords = {"policy": policy, **storage}
        self._keywords |= {"cache_dir": backend.cache_dir, "dump_dir": backend.dump_dir}

    def _attach(self, engine: Engine) -> None:
        self._engine = engine
        self._keywords = {}
        self._dispatcher, self._workers = Dispatcher(engine), Workers()
        # Routes refer to each other, and their graphs should not wait for the cycle collector.
        weakref.finalize(self, self._dispatcher.close).atexit = False

    @property
    def _plan(self) -> Plan:
        return routing_of(self).plans[0]

    def _sample_feeds(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        analysis = self._plan.analysis
        return sample_feeds(analysis.signature, completed(analysis, sizes), default_rng(0))

    def _compile_one_bucket(self) -> None:
        routes = routing_of(self).warm_routes()
        largest = {tuple(route.shapes.corners): route for route in reversed(routes)}  # By stage.
        warm(reversed(largest.values()), run=False)

    @cached_property
    def _sess(self) -> Any:
        """Optimum builds an IOBinding from this, even where it never uses one."""
        return idle_session()


def session_on(engine: Engine) -> InferenceSession:
    session = InferenceSession.__new__(InferenceSession)
    session._attach(engine)
    return session


def routing_of(session: InferenceSession) -> Routing:
    """The plans and the routes of a session, for the tools."""
    assert isinstance(session._engine, DynamicEngine)
    return session._engine.routing


def _unsupported(method: str, remedy: str) -> NoReturn:
    raise ConfigError(f"A dynshape session does not offer {method}. {remedy}")
