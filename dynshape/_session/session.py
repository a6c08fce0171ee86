"""The public session."""

import itertools
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any, NoReturn, Self

import numpy as np

from dynshape._config.buckets import parse_size
from dynshape._config.settings import Environment, Setting, from_argument
from dynshape._errors import ConfigError
from dynshape._model import load_model
from dynshape._plan import Plan, Policy
from dynshape._plan.samples import completed, sample_feeds
from dynshape._runtime import Backend, idle_session, to_numpy, to_ort_value
from dynshape._serve.feeds import FeedError, checked
from dynshape._serve.routes import Route
from dynshape._serve.stats import Stats
from dynshape._serve.warmup import warm
from dynshape._session.engine import DynamicEngine, Engine
from dynshape._session.metadata import ModelMetadata, NodeArg
from dynshape._session.recorder import Recorder

Folder = str | os.PathLike[str] | None

_MOST_ROUTES = 2048


class InferenceSession:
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
        cache_dir: Folder = None,
        cache_max_bytes: int | None = None,
        dump_dir: Folder = None,
        max_loaded: int | None = None,
    ) -> None:
        environment = Environment.read()
        settings = self._settings((*from_argument(dims), *environment.settings))
        self._begin(
            path_or_bytes,
            sess_options,
            providers,
            provider_options,
            Policy(settings, padding, overflow, pad_values or {}),
            None if max_loaded is None else parse_size(max_loaded, "max_loaded"),
            cache_dir=environment.cache_dir if cache_dir is None else cache_dir,
            dump_dir=environment.dump_dir if dump_dir is None else dump_dir,
            cache_max_bytes=cache_max_bytes,
        )

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """What onnxruntime returns for this request unpadded. Safe to call from many threads."""
        try:
            found = self._routes.get(tuple([(n, a.shape, a.dtype) for n, a in input_feed.items()]))
        except (AttributeError, TypeError):
            found = None
        if found is None:
            input_feed, found = self._find(input_feed)
        route, sizes = found
        names = self._selected(output_names) if output_names else self._outputs
        results = route(names, input_feed, run_options)
        self._runs += 1
        self._traffic.add(sizes)
        return results

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, then call `callback(results, user_data, error)`."""
        feeds, _ = checked(self._open_engine().signature, input_feed)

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

    def warmup(
        self, *, background: bool = False, run: bool = True, progress: bool = False
    ) -> threading.Thread | None:
        """Compile every bucket, largest first, and unless `run` is false, run each once.

        In the background, requests use the best bucket that is ready, and the thread is returned.
        """
        return self._open_engine().warm(background, run, progress)

    def stats(self) -> Stats:
        buckets, elements = self._engine.buckets(), self._engine.elements
        return Stats(
            runs=self._runs,
            compiles=sum(bucket.compiles for bucket in buckets),
            cache_hits=sum(bucket.cache_hits for bucket in buckets),
            padding_waste=elements.padded / elements.real if elements.real else 1.0,
            buckets=buckets,
        )

    def save_traffic(self, path: str | os.PathLike[str]) -> None:
        """Write the sizes of the requests so far as CSV, for `dynshape tune`."""
        self._traffic.save(path)

    def close(self) -> None:
        """Free the buckets. Runs in progress finish; later ones raise."""
        self._closed = True
        self._routes.clear()
        self._workers.shutdown(wait=False)
        self._engine.close()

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
        max_loaded: int | None,
        **storage: Any,
    ) -> None:
        model = load_model(path_or_bytes)
        backend = Backend(model, sess_options, providers, provider_options, **storage)
        self._attach(DynamicEngine(model, backend, policy, max_loaded))
        # Libraries such as Optimum read these two of onnxruntime's session.
        self._model_path = model.source if isinstance(model.source, str) else None
        self._model_bytes = model.source if isinstance(model.source, bytes) else None
        self._keywords = {"policy": policy, "max_loaded": max_loaded, **storage}

    def _attach(self, engine: Engine) -> None:
        self._engine = engine
        self._keywords = {}
        self._outputs = [value.name for value in engine.proto.graph.output]
        self._known_outputs = frozenset(self._outputs)
        self._routes: dict[Any, tuple[Route, tuple[int, ...]]] = {}
        self._places = {n: (x.name, axis) for x, axis, n in reversed([*engine.signature.axes()])}
        self._traffic = Recorder(engine.signature.dims)
        self._workers = ThreadPoolExecutor(thread_name_prefix="dynshape")
        self._runs = 0
        self._closed = False

    def _open_engine(self) -> Engine:
        if self._closed:
            raise ConfigError("The session is closed. Create a new one.")
        return self._engine

    def _find(
        self, given: Mapping[str, Any]
    ) -> tuple[Mapping[str, Any], tuple[Route, tuple[int, ...]]]:
        engine = self._open_engine()
        feeds, shapes = checked(engine.signature, given)
        key = tuple((n, s, None if s is None else feeds[n].dtype) for n, s in shapes.items())
        if (found := self._routes.get(key)) is None:
            settled = engine.settled
            places = map(self._places.__getitem__, engine.signature.dims)
            found = engine.route(feeds, shapes), tuple(feeds[n].shape[axis] for n, axis in places)
            if len(self._routes) >= _MOST_ROUTES:
                self._routes.clear()
            if settled and engine.settled:
                self._routes[key] = found
        return feeds, found

    def _selected(self, output_names: Sequence[str]) -> list[str]:
        if not self._known_outputs.issuperset(output_names):
            unknown = next(name for name in output_names if name not in self._known_outputs)
            raise FeedError(f"Invalid output name:{unknown}. The outputs are {self._outputs}.")
        return list(output_names)

    def _sample_feeds(self, sizes: Mapping[str, int]) -> dict[str, Any]:
        analysis = self._plan.analysis
        return sample_feeds(
            analysis.signature, completed(analysis, sizes), np.random.default_rng(0)
        )

    def _compile_one_bucket(self) -> None:
        """The largest of each stage."""
        assert isinstance(self._engine, DynamicEngine)
        for stage in self._plan.analysis.statics:
            for bucket in itertools.islice(self._plan.buckets(stage), 1):
                warm(self._engine.router, [(stage, bucket)], run=False)

    @cached_property
    def _sess(self) -> Any:
        """Optimum builds an IOBinding from this, even where it never uses one."""
        return idle_session()

    @property
    def _plan(self) -> Plan:
        assert isinstance(self._engine, DynamicEngine)
        return self._engine.router.plan


def _unsupported(method: str, remedy: str) -> NoReturn:
    raise ConfigError(f"A dynshape session does not offer {method}. {remedy}")
