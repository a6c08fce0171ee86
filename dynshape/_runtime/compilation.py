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
from dynshape._runtime.providers.spec import ProviderOptions
from dynshape._runtime.weights import linked


class Compilation:
    """`key` names the compiled code: it is a hash of the static graph and of its `context`.

    So it does not depend on dynshape's version. It is known beforehand, or once the graph is built.
    """

    def __init__(self, job: Job, context: str, model: Model, factory: Factory) -> None:
        self.job = job
        self.key = ""
        self.dump_folder: Path | None = None
        self._context = context
        self._model = model
        self._factory = factory
        self._built: tuple[ModelProto, dict[str, Any]] | None = None

    @property
    def name(self) -> str:
        # A label holds names from the model, which must not steer a path.
        words = re.findall(r"[A-Za-z0-9_=]+", self.job.label[:96])
        return "-".join([*words, self.key[:12]])

    def build(self) -> tuple[ModelProto, dict[str, Any]]:
        """The static graph and its description, made at most once."""
        if self._built is None:
            proto, description = self.job.build()
            graph = digest([Extent.of(proto.SerializeToString(deterministic=True))])
            self.key = digest_of_json([self._context, graph])
            proto = copy_of(proto)
            proto.graph.name = f"dynshape_{self.key}"  # Some providers name their files after it.
            self._built = proto, description
        return self._built

    def opener(self, entry: Path | None = None) -> Open:
        """Makes sessions for this bucket. Providers keep their own caches in `entry`, if given."""
        settings = self._settings(entry)
        return lambda graph, entries, **fields: self._factory.open(
            graph, settings, entries, **fields
        )

    def open_static(self, proto: ModelProto, entry: Path | None = None) -> Any:
        self.check(proto)
        return self.opener(entry)(*linked(self._model, proto))

    def check(self, proto: ModelProto) -> None:
        for provider in self._factory.providers:
            provider.spec.check_graph(proto)

    def own_dumps(self) -> list[Path]:
        """The folders outside `dump_dir` where providers were told to dump this bucket."""
        providers = self._factory.providers
        homes = (p.spec.own_dump and p.spec.own_dump.asked_for(p.settings) for p in providers)
        return [home / self.name for home in homes if home]

    def _settings(self, entry: Path | None) -> dict[str, ProviderOptions]:
        """Providers' own files are not safe across buckets, so each bucket gets its folders."""
        result = {}
        for provider in self._factory.providers:
            settings, spec = provider.settings, provider.spec
            folders = {}
            if cache := spec.own_cache:
                home = cache.asked_for(settings)
                folders[cache] = entry / provider.name if entry else home and home / self.name
            if dump := spec.own_dump:
                home = dump.asked_for(settings)
                ours = None if dump.switch in settings else self.dump_folder
                folders[dump] = home / self.name if home else ours
            for option, folder in folders.items():
                if folder:
                    # A provider reports a folder that it cannot use, or does without.
                    with suppress(OSError):
                        folder.mkdir(parents=True, exist_ok=True)
                    settings = option.redirect(settings, folder.absolute())
            if not entry and not self.dump_folder:
                settings = dict.fromkeys(spec.litter, "0") | settings
            result[provider.name] = settings
        return result
