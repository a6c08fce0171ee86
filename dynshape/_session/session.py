"""The public session."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Self

from dynshape._config.settings import Environment, from_argument, from_combinations
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError
from dynshape._plan import Policy
from dynshape._runtime.compiling import Backend, load_as_configured
from dynshape._serve.feeds import checked
from dynshape._serve.router import Routing
from dynshape._serve.routes import Feeds
from dynshape._serve.stats import Stats
from dynshape._session.dispatch import Dispatcher
from dynshape._session.engine import DynamicEngine, Engine
from dynshape._session.stream import Stream
from dynshape._session.surface import Surface, divert_bindings
from dynshape._session.workers import Workers

_MOST_MERGED_CALLS = 64


class InferenceSession(Surface):
    """Runs a variable-shape ONNX model in a few static shapes, with the unpadded model's answers.

    The first four parameters are onnxruntime's, and so are the last three, of which
    `enable_fallback` and `read_config_from_model` do nothing. docs/settings.md explains the others.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        *,
        dims: Mapping[Any, Any] | str | None = None,
        buckets: Iterable[Mapping[Any, int] | str] | None = None,
        padding: str = "exact",
        pad_values: Mapping[str, Any] | None = None,
        overflow: str = "split",
        cache_dir: str | os.PathLike[str] | None = None,
        cache_max_bytes: int | None = None,
        dump_dir: str | os.PathLike[str] | None = None,
        max_loaded: int | None = None,
        merge: bool = False,
        state: Mapping[str, str] | str | None = None,
        while_compiling: str = "wait",
        disabled_optimizers: Iterable[str] | None = None,
        enable_fallback: object = None,
        read_config_from_model: object = None,
    ) -> None:
        environment = Environment.read()
        policy = Policy(
            (*from_argument(dims), *environment.settings),
            padding,
            overflow,
            pad_values or {},
            max_loaded,
            combinations=from_combinations(buckets),
            while_compiling=while_compiling,
            merge=merge,
            state=StateNames.of(state),
        )
        self._begin(
            path_or_bytes,
            sess_options,
            providers,
            provider_options,
            self._adjusted(policy),
            cache_dir=environment.cache_dir if cache_dir is None else cache_dir,
            dump_dir=environment.dump_dir if dump_dir is None else dump_dir,
            cache_max_bytes=cache_max_bytes,
            disabled_optimizers=disabled_optimizers,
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

    def stream(self, initial: Feeds | None = None) -> Stream:
        """A sequence of requests that keeps the model's state. `initial` is what it starts from."""
        if (state := self._dispatcher.open_engine().state) is None:
            raise ConfigError(
                "This session has no state to stream. Name it when you create the session, as in "
                "state={'past_key_values.*': 'present.*'}. 'auto' knows only the usual names."
            )
        return Stream(self.run, state, [each.name for each in self.get_outputs()], initial)

    def warmup(
        self,
        *,
        background: bool = False,
        run: bool = True,
        progress: bool = False,
        link: bool = False,
    ) -> threading.Thread | None:
        """Compile every bucket, largest first, and unless `run` is false, run each once.

        In the background, requests use the best bucket that is ready, and the thread is returned.
        `link` first compiles them into one binary in `cache_dir`, where the provider can do that.
        """
        engine = self._dispatcher.open_engine()
        if link:
            engine.link()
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
            InferenceSession._restored, **self._keywords | self._engine.configuration()
        ), ()

    def _adjusted(self, policy: Policy) -> Policy:
        return policy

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
        self._attach(engine := DynamicEngine(model, backend, policy))
        if policy.merge:  # Only calls that have a thread can wait together, and so share a run.
            self._workers.most = _MOST_MERGED_CALLS
        # Libraries such as Optimum read these two of onnxruntime's session.
        self._model_path = model.source if isinstance(model.source, str) else None
        self._model_bytes = model.source if isinstance(model.source, bytes) else None
        self._keywords = {"policy": engine.policy, **storage}
        self._keywords |= {"cache_dir": backend.cache_dir, "dump_dir": backend.dump_dir}

    def _attach(self, engine: Engine) -> None:
        divert_bindings()
        self._engine = engine
        self._keywords = {}
        self._dispatcher = Dispatcher(engine)
        self._workers: Workers = Workers()
        # Routes refer to each other, and their graphs should not wait for the cycle collector.
        weakref.finalize(self, self._dispatcher.close).atexit = False


def session_on(engine: Engine) -> InferenceSession:
    session = InferenceSession.__new__(InferenceSession)
    session._attach(engine)
    return session


def routing_of(session: InferenceSession) -> Routing:
    """The plans and the routes of a session, for the tools."""
    assert isinstance(session._engine, DynamicEngine)
    return session._engine.routing
