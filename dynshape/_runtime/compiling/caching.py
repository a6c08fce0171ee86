"""Compiling through the cache, in whichever form the provider can be restored from."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._errors import DynshapeError, logger
from dynshape._model import Model
from dynshape._runtime.cache.cache import Cache
from dynshape._runtime.cache.notes import Configurations, Note, NoteArchive, Notes
from dynshape._runtime.cache.store import files_of
from dynshape._runtime.cache.version import code_version
from dynshape._runtime.compiling.compilation import Compilation
from dynshape._runtime.compiling.linking import Links
from dynshape._runtime.compiling.sharing import Optimizer, is_shared_already
from dynshape._runtime.compiling.weights import FILE_ERRORS, context_entries, is_precompiled
from dynshape._runtime.factory import differences
from dynshape._runtime.job import Job, Opened, Verdict
from dynshape._runtime.ort import placement_of
from dynshape._runtime.providers.choice import Provider
from dynshape._runtime.providers.spec import Form
from dynshape._signals import unless_signalled

log = logger(__name__)

GRAPH = "graph.onnx"
_VERDICTS = "verdicts"  # The family of their notes.


class Caching:
    """Loads and stores buckets. A fault of the cache costs time and a warning, never a request."""

    def __init__(
        self,
        cache: Cache,
        model: Model,
        provider: Provider,
        context: str,
        identity: dict[str, Any],
        warn: Callable[[str, str], None],
    ) -> None:
        self.cache = cache
        self._model = model
        self._provider = provider
        self._warn = warn
        self._optimizer = Optimizer(model, cache.store)
        self._notes = Notes(cache.root, context)
        self._identity = identity
        self._configurations = Configurations(cache.root, model.fingerprint, identity)
        self.archive = NoteArchive(self._notes)
        self.links = Links(cache, self._notes, warn)
        self._used: set[str] = set()

    def stored(self, family: str) -> list[tuple[Mapping[str, int], float]]:
        notes = list(self._notes.of(family).values())
        return [(note.sizes, note.seconds) for note in notes if self.cache.has(note.key)]

    def is_stored(self, job: Job) -> bool:
        """Whether this version of dynshape has kept the bucket. No file is checked."""
        note = self._notes.of(job.family).get(job.key)
        return note is not None and note.code == code_version() and self.cache.has(note.key)

    def open(
        self, compilation: Compilation, without_cache: Callable[[Compilation], Opened]
    ) -> Opened:
        job, code, started = compilation.job, code_version(), time.perf_counter()
        note = self._notes.of(job.family).get(job.key)
        opened = None
        if note and code and note.code == code and not compilation.key:
            compilation.key = note.key
            opened = self._load(compilation)
        opened = opened or self._load_or_add(compilation, without_cache)
        self._used.add(key := compilation.key)
        if self.cache.has(key):
            seconds = note.seconds if note and opened.cached else time.perf_counter() - started
            self._notes.write(
                job.family,
                Note(key, job.key, code, {n: int(s) for n, s in job.sizes.items()}, seconds),
            )
            self.archive.keep_beside(key)
            if not opened.cached:
                self._configurations.keep_beside(key)
        if not opened.cached and self.cache.trim(key) & self._used:
            self._warn(
                "cap",
                f"The buckets of this session do not fit in the {self.cache.max_bytes} bytes that "
                f"the cache {self.cache.folder} may hold, so some will be compiled again on the "
                "next start. Raise cache_max_bytes, or use fewer buckets.",
            )
        return opened._replace(verdict=self.verdict(key)) if opened.cached else opened

    def verdict(self, key: str) -> Verdict | None:
        note = self._notes.of(_VERDICTS).get(key)
        return Verdict(*json.loads(note.text)) if note else None

    def keep(self, key: str, verdict: Verdict) -> None:
        """Store a verdict. It is kept by the compiled code's key, so it outlives an upgrade."""
        self._notes.write(_VERDICTS, Note(key, key, None, text=json.dumps(astuple(verdict))))

    def link(self, compilations: Sequence[Compilation]) -> str:
        for each in compilations:
            each.build()
        members = list({each.key: each for each in compilations}.values())
        label = " + ".join(each.job.label for each in members)
        return self.links.write(self._model, members, self._about(label))

    def _load_or_add(
        self, compilation: Compilation, without_cache: Callable[[Compilation], Opened]
    ) -> Opened:
        compilation.build()
        if found := self._load(compilation):
            return found
        try:
            opened: Opened = self.cache.locked(
                compilation.key,
                lambda: self._load(compilation) or self._add(compilation, without_cache),
            )
        except unless_signalled(OSError) as error:
            # The lock cannot be taken, as on a read-only disk.
            opened = without_cache(compilation)
            self._warn_of(error)
        return opened

    def _load(self, compilation: Compilation) -> Opened | None:
        if self._provider.spec.links and (linked := self.links.open(compilation)):
            return linked
        if (entry := self.cache.find(compilation.key)) is None:
            return None
        try:
            session = self._restore(compilation, Form(entry.form), self.cache.root / entry.folder)
        except DynshapeError:
            raise
        except unless_signalled(*FILE_ERRORS) as error:
            log.info("The cached bucket %s does not load: %s", compilation.job.label, error)
            return None
        placement = {provider: tuple(nodes) for provider, nodes in entry.placement.items()}
        return Opened(session, placement, cached=True)

    def _restore(self, compilation: Compilation, form: Form, folder: Path) -> Any:
        graph = folder / GRAPH
        match form:
            case Form.CONTEXT | Form.LINKED:
                return compilation.opener()(graph, {})
            case Form.OPTIMIZED:
                return self._optimizer.open(graph.read_bytes(), compilation.opener())
            case Form.STATIC:
                return compilation.open_static(ModelProto.FromString(graph.read_bytes()), folder)

    def _add(
        self, compilation: Compilation, without_cache: Callable[[Compilation], Opened]
    ) -> Opened:
        """Compile a bucket and store it. The entry is committed only once it has loaded back."""
        self._explain_miss(compilation.label)
        proto, _ = compilation.build()
        form = self._form(proto)
        session = None
        weights: list[str] = []
        try:
            with self.cache.new_folder(compilation.key) as folder:
                graph = folder / GRAPH
                if form is Form.OPTIMIZED:
                    optimized, placement = self._optimizer.optimize(
                        proto, compilation.opener(), folder
                    )
                    graph.write_bytes(optimized.SerializeToString())
                    weights += files_of(optimized)
                else:
                    session = self._compile(compilation, proto, form, folder)
                    placement = placement_of(session)
                    if not self._provider.is_among(session.get_providers()):
                        # The provider did not start. Store nothing, since it may start next time.
                        return Opened(session, placement)
                if not graph.exists():  # There is no context if the provider took no node.
                    form = Form.STATIC
                    graph.write_bytes(proto.SerializeToString())
                else:
                    session = self._restore(compilation, form, folder)
                self.cache.commit(
                    folder, form, weights, placement, **self._about(compilation.job.label)
                )
        except DynshapeError:
            raise
        except unless_signalled(*FILE_ERRORS) as error:
            # If the graph is at fault and not the cache, this raises.
            opened = Opened(session, placement) if session else without_cache(compilation)
            self._warn_of(error)
            return opened
        return Opened(session, placement)

    def _explain_miss(self, label: str) -> None:
        found = (differences(other, self._identity) for other in self._configurations.others())
        if nearest := min(found, key=len, default=None):
            log.warning(
                "Compiling %s, although the cache %s holds this model. What differs is %s.",
                label,
                self.cache.folder,
                "; ".join(nearest),
            )

    def _compile(
        self, compilation: Compilation, proto: ModelProto, form: Form, folder: Path
    ) -> Any:
        if form is Form.STATIC:
            return compilation.open_static(proto, folder)
        return compilation.open_static(proto, **context_entries(folder / GRAPH))

    def _form(self, proto: ModelProto) -> Form:
        form = self._provider.spec.form
        shared = form is Form.OPTIMIZED and is_shared_already(self._model, proto)
        return Form.STATIC if shared or is_precompiled(proto) else form

    def _about(self, label: str) -> dict[str, str]:
        source = self._model.source
        name = Path(source).name if isinstance(source, str) else "bytes"
        model = f"{name}@{self._model.fingerprint[:8]}"
        return {"model": model, "bucket": label, "provider": self._provider.name}

    def _warn_of(self, error: Exception) -> None:
        remedy = "Check that the folder is writable and that its disk has room"
        if not isinstance(error, OSError):
            remedy += f"; if so, this build of {self._provider.name} cannot restore what it saves"
        self._warn(
            "cache",
            f"A bucket could not be kept in the cache {self.cache.folder}, and will be compiled "
            f"again on the next start: {str(error).strip()}. {remedy}.",
        )
