"""Turns static graphs into sessions on the user's providers."""

import time
from typing import Any

from onnx import ModelProto

from dynshape._errors import ProviderError
from dynshape._model import Model
from dynshape._runtime.job import Compiled, Job, Run
from dynshape._runtime.ort import CPU, RUN_ERRORS, InferenceSession, copy_options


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
        self.session_options = sess_options() if callable(sess_options) else sess_options
        self.providers = [CPU]
        self.provider_options: dict[str, dict[str, str]] = {CPU: {}}
        self.allows_cpu = True

    def compile(self, job: Job) -> Compiled:
        started = time.perf_counter()
        proto, _ = job.build()
        if self._dump_dir:
            import hashlib, pathlib

            folder = pathlib.Path(self._dump_dir, hashlib.sha256(job.key.encode()).hexdigest()[:12])
            folder.mkdir(parents=True, exist_ok=True)
            self._model.save(proto, folder / "graph.onnx")
        try:
            run = self.on_cpu(proto)
        except RUN_ERRORS as error:
            raise ProviderError(f"The bucket {job.label} failed to compile: {error}") from error
        return Compiled(run, False, time.perf_counter() - started, {})

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        pass

    def on_cpu(self, proto: ModelProto) -> Run:
        options = copy_options(self.session_options)
        run: Run = InferenceSession(self._model.serialize(proto), options, [CPU])._sess.run
        return run

    def configuration(self) -> dict[str, Any]:
        return {"sess_options": None, "providers": self.providers, "provider_options": None}

    def close(self) -> None:
        pass
