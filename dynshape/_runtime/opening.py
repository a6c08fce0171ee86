"""The options with which one graph, or one group of graphs, is handed to the providers."""

import re
from collections.abc import Mapping, Sequence, Set
from pathlib import Path
from typing import Any

from dynshape._runtime import fork
from dynshape._runtime.factory import Factory
from dynshape._runtime.job import Open
from dynshape._runtime.options import entry
from dynshape._runtime.providers.spec import ProviderOptions
from dynshape._runtime.runner import Runner
from dynshape._signals import ignoring

# Together they join the sessions of a process into one group, in the order of their creation.
SHARE_CONTEXTS, STOP_SHARING = "ep.share_ep_contexts", "ep.stop_share_ep_contexts"
ONE_GROUP = fork.lock()  # The provider keeps the open group in state of the whole process.


class Opening:
    """One static graph on its way to a session: its name, and its providers' options and folders.

    `key` is a hash that tells the graph from every other. `precompiled` says that the user's own
    model is an EPContext model, which may belong to a group that the user's options describe.
    """

    def __init__(
        self, factory: Factory, label: str, key: str = "", *, precompiled: bool = False
    ) -> None:
        self.label, self.key = label, key
        self.captures = factory.captures
        self.dump_folder: Path | None = None
        self._factory = factory
        self._precompiled = precompiled

    @property
    def name(self) -> str:
        # A label holds names from the model, and a bundle names the key. Neither may steer a path.
        words = re.findall(r"[A-Za-z0-9_=]+", f"{self.label[:48]} {self.key[:12]}")
        return "-".join(words)

    def opener(self, home: Path | None = None, operators: Set[str] = frozenset()) -> Open:
        """Makes sessions for this graph. Providers keep their own caches in `home`, if given."""
        factory, settings, ours = self._factory, self._settings(home), self._entries()
        for provider in factory.providers:
            settings[provider.name] = provider.spec.fit_options(settings[provider.name], operators)

        def open_(graph: bytes | Path, entries: Mapping[str, object], **fields: object) -> Any:
            session = factory.open(graph, settings, {**ours, **entries}, **fields)
            if factory.first.spec.compiles_in_first_run:  # Before the cache takes its files.
                Runner(session, factory.exclusive, factory.first.spec).run_once()
            return session

        return open_

    def own_dumps(self) -> list[Path]:
        """The folders outside `dump_dir` where providers were told to dump this bucket."""
        providers = self._factory.providers
        homes = (p.spec.own_dump and p.spec.own_dump.asked_for(p.settings) for p in providers)
        return [home / self.name for home in homes if home]

    @property
    def _gave_up_capture(self) -> bool:
        return self._factory.captures and not self.captures

    def _entries(self) -> dict[str, object]:
        """The session entries of the user's that this bucket must do without."""
        unwanted = [] if self._precompiled else [SHARE_CONTEXTS, STOP_SHARING]
        if self._gave_up_capture:
            captures = (provider.spec.capture for provider in self._factory.providers)
            unwanted += [each.entry for each in captures if each and each.entry]
        return {key: 0 for key in unwanted if entry(self._factory.options, key)}

    def _settings(self, home: Path | None) -> dict[str, ProviderOptions]:
        """Each provider's options, with folders for this bucket, since files cannot be shared."""
        result = {}
        for index, provider in enumerate(self._factory.providers):
            settings, spec = provider.settings, provider.spec
            folders = {}
            if cache := spec.own_cache:
                asked = cache.asked_for(settings)
                folders[cache] = home / str(index) if home else asked and asked / self.name
            if dump := spec.own_dump:
                asked = dump.asked_for(settings)
                ours = None if dump.switch in settings else self.dump_folder
                folders[dump] = asked / self.name if asked else ours
            for log in spec.own_logs:
                asked = log.asked_for(settings)
                folders[log] = asked and asked / self.name
            for option, folder in folders.items():
                if folder:
                    # A provider reports a folder that it cannot use, or does without.
                    with ignoring(OSError):
                        folder.mkdir(parents=True, exist_ok=True)
                    settings = option.redirect(settings, folder.absolute(), spec.spell(True))
            if not home and not self.dump_folder:
                settings = dict.fromkeys(spec.litter, "0") | settings
            if spec.key_option:
                settings = settings | {spec.key_option: self.key[:20]}
            if self._gave_up_capture and spec.capture and spec.capture.option:
                settings = settings | {spec.capture.option: spec.spell(False)}
            result[provider.name] = settings
        return result


def joining(last: bool) -> dict[str, int]:
    """The session entries of a member of a group."""
    return {SHARE_CONTEXTS: 1, STOP_SHARING: int(last)}


def open_group(open_: Open, graphs: Sequence[Path]) -> list[Any]:
    """A session for each graph of a linked binary, which loads as a whole. Hold `ONE_GROUP`."""
    return [open_(graph, joining(graph == graphs[-1])) for graph in graphs]
