"""One bucket on its way to a session: its graph, its name and its providers' folders."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._model import Model
from dynshape._model.files import digest, digest_of_json
from dynshape._model.model import copy_of
from dynshape._model.storage import Extent
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Job, Open
from dynshape._runtime.options import entry as entry_of
from dynshape._runtime.providers.spec import ProviderOptions
from dynshape._runtime.weights import is_precompiled, linked

# Together they join the sessions of a process into one group, in the order of their creation.
SHARE_CONTEXTS, STOP_SHARING = "ep.share_ep_contexts", "ep.stop_share_ep_contexts"


class Compilation:
    """`key` names the compiled code: it is a hash of the static graph and of its `context`.

    So it does not depend on dynshape's version. It is known beforehand, or once the graph is built.
    """

    def __init__(self, job: Job, context: str, model: Model, factory: Factory) -> None:
        self.job = job
        self.key = ""
        self.captures = factory.captures
        self.dump_folder: Path | None = None
        self._context = context
        self._model = model
        self._factory = factory
        self._built: tuple[ModelProto, dict[str, Any]] | None = None

    @property
    def name(self) -> str:
        # A label holds names from the model, which must not steer a path.
        words = re.findall(r"[A-Za-z0-9_=]+", self.job.label[:48])
        return "-".join([*words, self.key[:12]])

    def build(self) -> tuple[ModelProto, dict[str, Any]]:
        """The static graph and its description, made at most once."""
        if self._built is None:
            proto, description = self.job.build()
            proto = copy_of(proto)
            # Some providers name their files after the graph, and ignore its weights.
            proto.graph.name = f"dynshape_{self._hash(proto)[:20]}"
            for provider in self._factory.providers:
                proto = provider.spec.fit_graph(proto, provider.settings)
            self.key = self._hash(proto)
            self._built = proto, description
        return self._built

    def opener(self, entry: Path | None = None, static: ModelProto | None = None) -> Open:
        """Makes sessions for this bucket. Providers keep their own caches in `entry`, if given."""
        settings, ours = self._settings(entry), self._entries()
        if static:
            for provider in self._factory.providers:
                settings[provider.name] = provider.spec.fit_options(settings[provider.name], static)
        return lambda graph, entries, **fields: self._factory.open(
            graph, settings, {**ours, **entries}, **fields
        )

    def open_static(self, proto: ModelProto, entry: Path | None = None, **entries: object) -> Any:
        for provider in self._factory.providers:
            provider.spec.check_graph(proto)
        graph, needed = linked(self._model, proto)
        return self.opener(entry, proto)(graph, needed | entries)

    def own_dumps(self) -> list[Path]:
        """The folders outside `dump_dir` where providers were told to dump this bucket."""
        providers = self._factory.providers
        homes = (p.spec.own_dump and p.spec.own_dump.asked_for(p.settings) for p in providers)
        return [home / self.name for home in homes if home]

    def _hash(self, proto: ModelProto) -> str:
        graph = digest([Extent.of(proto.SerializeToString(deterministic=True))])
        return digest_of_json([self._context, graph])

    @property
    def _gave_up_capture(self) -> bool:
        return self._factory.captures and not self.captures

    def _entries(self) -> dict[str, object]:
        """The session entries of the user's that this bucket must do without."""
        unwanted = [] if is_precompiled(self._model.proto) else [SHARE_CONTEXTS, STOP_SHARING]
        if self._gave_up_capture:
            captures = (provider.spec.capture for provider in self._factory.providers)
            unwanted += [each.entry for each in captures if each and each.entry]
        return {key: 0 for key in unwanted if entry_of(self._factory.options, key)}

    def _settings(self, entry: Path | None) -> dict[str, ProviderOptions]:
        """Providers' own files are not safe across buckets, so each bucket gets its folders."""
        result = {}
        for index, provider in enumerate(self._factory.providers):
            settings, spec = provider.settings, provider.spec
            folders = {}
            if cache := spec.own_cache:
                home = cache.asked_for(settings)
                folders[cache] = entry / str(index) if entry else home and home / self.name
            if dump := spec.own_dump:
                home = dump.asked_for(settings)
                ours = None if dump.switch in settings else self.dump_folder
                folders[dump] = home / self.name if home else ours
            for option, folder in folders.items():
                if folder:
                    # A provider reports a folder that it cannot use, or does without.
                    with suppress(OSError):
                        folder.mkdir(parents=True, exist_ok=True)
                    settings = option.redirect(settings, folder.absolute(), spec.spell(True))
            if not entry and not self.dump_folder:
                settings = dict.fromkeys(spec.litter, "0") | settings
            if spec.key_option:
                settings = settings | {spec.key_option: self.key[:20]}
            if self._gave_up_capture and spec.capture and spec.capture.option:
                settings = settings | {spec.capture.option: spec.spell(False)}
            result[provider.name] = settings
        return result
