"""The public session."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, Self

from dynshape._bundle.folder import is_bundle
from dynshape._bundle.source import BundleSource
from dynshape._config.policy import Policy
from dynshape._config.settings import Environment, from_argument, from_combinations
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError
from dynshape._serve.executor import Executor
from dynshape._serve.feeds import checked
from dynshape._serve.stats import Stats
from dynshape._serve.work import Feeds
from dynshape._session.stream import Stream, step_together
from dynshape._session.surface import SessionSource, Surface, divert_bindings
from dynshape._session.workers import Workers

if TYPE_CHECKING:
    from dynshape._session.compiling import ModelSource


class InferenceSession(Surface):
    """Runs a variable-shape ONNX model in a few static shapes, with the unpadded model's answers.

    The first four parameters are onnxruntime's, and so are the last three, of which
    `enable_fallback` and `read_config_from_model` do nothing. docs/settings.md explains the others.
    The first may also be the folder of a bundle, which `build` wrote.

    The examples use the model of docs/tutorial.md, which subtracts the mean from each row.

    >>> session = dynshape.InferenceSession("centre.onnx", dims={"batch": 1, "length": 8})
    >>> session.run(None, {"x": np.float32([[2, 4, 6]])})[0].tolist()
    [[-2.0, 0.0, 2.0]]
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
        state: Mapping[str, str] | str | Literal[False] | None = "auto",
        while_compiling: str = "wait",
        check: bool = True,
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
            check=check,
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
        return self._executor.run(output_names, input_feed, run_options)

    def run_many(
        self,
        output_names: Iterable[str] | None,
        input_feeds: Iterable[Feeds],
        run_options: Any = None,
        *,
        streams: Iterable[Stream] | None = None,
    ) -> list[list[Any]]:
        """What `run` returns for each request, in order. An error names its request's index.

        With `streams`, each request is one step of its stream. If any fails, no stream advances.

        >>> dims = {"batch": 1, "length": 8}
        >>> session = dynshape.InferenceSession("centre.onnx", dims=dims, merge=True)
        >>> requests = [{"x": np.float32([[1, 3]])}, {"x": np.float32([[2, 4, 6]])}]
        >>> [y.tolist() for (y,) in session.run_many(None, requests)]
        [[[-1.0, 1.0]], [[-2.0, 0.0, 2.0]]]
        >>> session.stats().buckets[0].runs
        1
        """
        if streams is not None:
            return step_together(self, streams, output_names, input_feeds, run_options)
        return self._executor.run_many(output_names, input_feeds, run_options)

    def submit(
        self, output_names: Iterable[str] | None, input_feed: Feeds, run_options: Any = None
    ) -> Future[list[Any]]:
        """Start `run` on one of a few threads. Leave the arrays unchanged until it is done.

        The future gives the outputs, or raises what `run` would. Cancelling it drops a request
        that still waits. In a coroutine, await `asyncio.wrap_future(future)`.

        >>> session = dynshape.InferenceSession("centre.onnx")
        >>> session.submit(None, {"x": np.float32([[1, 3]])}).result()[0].tolist()
        [[-1.0, 1.0]]
        """
        names = list(output_names or ())
        feeds = dict(input_feed) if isinstance(input_feed, Mapping) else input_feed
        return self._workers.submit(partial(self._executor.work, names, feeds, run_options))

    def run_async(
        self,
        output_names: Iterable[str] | None,
        input_feed: Feeds,
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Run on another thread, then call `callback(results, user_data, error)`."""
        feeds, _ = checked(self._executor.plan.signature, input_feed)

        def report(future: Future[list[Any]]) -> None:
            error = future.exception()
            try:
                callback([] if error else future.result(), user_data, str(error or ""))
            except Exception:  # It goes where the exception of any other thread does.
                thread = threading.current_thread()
                threading.excepthook(threading.ExceptHookArgs([*sys.exc_info(), thread]))

        work = partial(self._executor.work, list(output_names or ()), feeds, run_options)
        self._workers.submit(work, when_done=report)

    def stream(self, initial: Feeds | None = None) -> Stream:
        """A sequence of requests that keeps the model's state. `initial` is what it starts from."""
        self._executor.lease()
        if (state := self._executor.plan.state) is None:
            raise ConfigError(
                "This session has no state to stream. Name it when you create the session, as in "
                "state={'past_key_values.*': 'present.*'}. 'auto' finds only a cache."
            )
        return Stream(self, state, initial)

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

        >>> session = dynshape.InferenceSession("centre.onnx", dims={"batch": 1, "length": [4, 16]})
        >>> session.warmup()
        >>> session.stats().compiles
        2
        """
        executor = self._executor
        executor.lease()
        if link:
            self._source.link([each.graph.job for each in executor.rehearsals()])
        if background:
            return executor.warm_in_background(run, progress, owner=self)
        executor.warm(run, progress)
        return None

    def stats(self) -> Stats:
        """What this session has run and compiled so far.

        >>> session = dynshape.InferenceSession("centre.onnx", dims={"batch": 1, "length": 8})
        >>> _ = session.run(None, {"x": np.float32([[1, 3]])})
        >>> session.stats().runs, session.stats().padding_waste
        (1, 4.0)
        """
        return self._executor.stats(self._workers.waiting)

    def save_traffic(self, path: str | os.PathLike[str]) -> None:
        """Write the sizes of the requests so far as CSV, for `dynshape tune`."""
        self._executor.traffic.save(path)

    def close(self) -> None:
        """Free the buckets. Requests that were accepted finish; later ones raise."""
        self._executor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Callable[[], "InferenceSession"], tuple[()]]:
        return partial(
            InferenceSession._restored, **self._keywords | self._source.configuration()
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
        arguments = path_or_bytes, sess_options, providers, provider_options, policy
        if is_bundle(path_or_bytes):
            bundle = BundleSource(*arguments, storage.get("disabled_optimizers"))
            self._attach(bundle, bundle.policy)
            self._keywords = {"policy": bundle.policy, **storage}
            origin: str | bytes = str(bundle.folder.path)
        else:
            from dynshape._session.compiling import ModelSource  # It needs the onnx package.

            source = ModelSource.open(*arguments, **storage)
            self._attach(source, policy)
            folders = {"cache_dir": source.backend.cache_dir, "dump_dir": source.backend.dump_dir}
            self._keywords = {"policy": source.policy, **storage, **folders}
            origin = source.model.source
        # Libraries such as Optimum read these two of onnxruntime's session.
        self._model_path = origin if isinstance(origin, str) else None
        self._model_bytes = origin if isinstance(origin, bytes) else None

    def _attach(self, source: SessionSource, policy: Policy) -> None:
        divert_bindings()
        self._source = source
        self._keywords = {}
        self._executor = Executor(source, policy)
        self._workers = Workers(self._executor)
        # Routes refer to each other, and their graphs should not wait for the cycle collector.
        weakref.finalize(self, self._executor.close).atexit = False


def session_on(source: SessionSource, policy: Policy) -> InferenceSession:
    session = InferenceSession.__new__(InferenceSession)
    session._attach(source, policy)
    return session


def executor_of(session: InferenceSession) -> Executor:
    """The executor of a session, for the tools."""
    return session._executor


def source_of(session: InferenceSession) -> "ModelSource":
    from dynshape._session.compiling import ModelSource

    if not isinstance(session._source, ModelSource):
        raise ConfigError("This needs the model itself, and not a bundle.")
    return session._source
