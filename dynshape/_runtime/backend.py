"""Turns static graphs into sessions on the user's providers."""

import time
from typing import Any

from onnx import ModelProto

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Compiled, Job, Run
from dynshape._runtime.ort import LOAD_ERRORS, placement_of, run_of
from dynshape._runtime.weights import linked


class Backend:
    def __init__(
        self,
        model: Model,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        *,
        cache_dir: Any = None,
        dump_dir: Any = None,
        cache_max_bytes: int | None = None,
    ) -> None:
        self._model = model
        self._dump_dir = dump_dir
        self._factory = factory = Factory(model.proto, sess_options, providers, provider_options)
        self.session_options = factory.options
        self.providers = factory.names
        self.provider_options = {name: {} for name in self.providers} | {
            provider.name: provider.settings for provider in factory.providers
        }
        self.allows_cpu = factory.allows_cpu

    def compile(self, job: Job) -> Compiled:
        started = time.perf_counter()
        proto, _ = job.build()
        graph, entries = linked(self._model, proto)
        try:
            session = self._factory.open(graph, self.provider_options, entries)
        except LOAD_ERRORS as error:
            raise ProviderError(f"The bucket {job.label} failed to compile: {error}") from error
        return Compiled(
            run_of(session), False, time.perf_counter() - started, placement_of(session)
        )

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        pass

    def on_cpu(self, proto: ModelProto) -> Run:
        return run_of(self._factory.open_on_cpu(*linked(self._model, proto)))

    def configuration(self) -> dict[str, Any]:
        return self._factory.configuration()

    def close(self) -> None:
        pass
