"""Makes onnxruntime sessions as the user configured them, without touching their objects."""

import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from dynshape._errors import ConfigError, ProviderError, warn
from dynshape._runtime import arena
from dynshape._runtime.options import (
    NO_CPU,
    NO_OPTIMIZERS,
    Snapshot,
    copy_options,
    entry,
    providers_in,
    set_entry,
)
from dynshape._runtime.ort import CPU, TURN, InferenceSession, native
from dynshape._runtime.providers import installation
from dynshape._runtime.providers.choice import Provider, parse, resolve
from dynshape._runtime.providers.spec import ProviderOptions
from dynshape._signals import ignoring

_DEFAULT_ENTRIES = {
    # Each session has its own threads. Left spinning, they slow down the next bucket's run.
    "session.force_spinning_stop": "1",
    "session.record_ep_graph_assignment_info": "1",
}
_USE_A_FUNCTION = "Pass sess_options as a module-level function that makes new options."


class Factory:
    """The user's session options and providers.

    A copy of a SessionOptions loses its custom operator libraries, and its devices. Where those
    matter, each session's options come from the user's function, or else are the user's very
    object, which is then `frozen`: nothing can be added to it.

    `custom_operators` says whether the model has any. `harmful_on_cpu` names the optimisers to turn
    off if the provider is the CPU.
    """

    def __init__(
        self,
        sess_options: Any = None,
        providers: Any = None,
        provider_options: Any = None,
        disabled_optimizers: Any = None,
        *,
        custom_operators: bool = False,
        harmful_on_cpu: Callable[[], Iterable[str]] = tuple,
    ) -> None:
        self.options, self._function = _unpack(sess_options)
        self._wanted = parse(providers, provider_options)
        attached = providers_in(self.options) if self.options.has_providers() else {}
        self.providers = resolve(
            {name: {**attached.get(name, {}), **given} for name, given in self._wanted.items()}
            if attached and self._wanted
            else self._wanted or dict(attached)
        )
        self.first = next((p for p in self.providers if p.spec.takes_nodes), self.providers[0])
        self.allows_cpu = entry(self.options, NO_CPU) != "1"

        self._devices_unknown = not self._wanted and not all(map(_can_add_again, attached.items()))
        self._copyable = not (
            self._devices_unknown or (sess_options is not None and custom_operators)
        )
        self.frozen = not self._copyable and self._function is None
        self._original = None if sess_options is None else copy_options(self.options)
        self._optimizers_off = set(_optimizer_names(disabled_optimizers))
        if self.first.name == CPU and not entry(self.options, NO_OPTIMIZERS):
            self._optimizers_off.update(harmful_on_cpu())
        self.captures = any(provider.captures(self.options) for provider in self.providers)
        self.exclusive = self.captures or any(each.spec.exclusive for each in self.providers)
        self._validate()

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([*(provider.name for provider in self.providers), CPU]))

    @property
    def why_not_cached(self) -> str | None:
        if self._devices_unknown:
            return (
                "the devices and provider options in sess_options cannot be read back. "
                "Name the provider and its options in `providers`."
            )
        return f"sess_options cannot be copied. {_USE_A_FUNCTION}" if self.frozen else None

    def identity(self) -> dict[str, Any]:
        """All that the compiled code depends on, apart from the graph."""
        return {
            "onnxruntime": [native.get_version_string(), native.get_build_info()],
            "options": Snapshot.of(self.options).identity(),
            "disabled_optimizers": sorted(self._optimizers_off),
            "providers": [each.identity() for each in self._compilers()],
        }

    def configuration(self) -> dict[str, Any]:
        """Arguments that pickle, and that make an equal factory."""
        sess_options: Any = None
        providers = [(provider.name, provider.settings) for provider in self.providers]
        if self._function is not None and _pickles(self._function):
            sess_options, providers = self._function, providers if self._wanted else []
        elif not self._copyable:
            raise ConfigError(
                "This session cannot be pickled, since its sess_options may hold custom operators "
                f"or devices. {_USE_A_FUNCTION}"
            )
        elif self._original is not None:
            sess_options = Snapshot.of(self._original)
        return {"sess_options": sess_options, "providers": providers, "provider_options": None}

    def open(
        self,
        graph: bytes | Path,
        settings: Mapping[str, ProviderOptions],
        entries: Mapping[str, object],
        **fields: object,
    ) -> Any:
        """A session on the user's providers, each with its `settings`."""
        options = self._adjusted(self._new_options(), entries, fields, self.first.name == CPU)
        by_name = self._attach(options, settings)
        session = self._session(graph, options, by_name, self.exclusive)
        self._check_started(session.get_providers())
        return session

    def open_plain(self, provider: Provider, graph: bytes) -> Any:
        """A session in a provider's memory, with none of the user's options and no capture."""
        spec, options = provider.spec, native.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        settings = provider.settings
        settings = {
            k: v for k, v in settings.items() if not spec.capture or k != spec.capture.option
        }
        if provider.devices:
            options.add_provider_for_devices(provider.devices, settings)
            return self._session(graph, options, None, self.exclusive)
        if spec.memory_of:
            settings = {"device_id": str(provider.device_id)}
        by_name = [(spec.memory_of or provider.name, settings)]
        return self._session(graph, options, by_name, self.exclusive)

    def open_on_cpu(
        self, graph: bytes | Path, entries: Mapping[str, object], **fields: object
    ) -> Any:
        if self._copyable and not self.allows_cpu:
            snapshot = Snapshot.of(self._original)
            options = replace(snapshot, entries=snapshot.entries | {NO_CPU: "0"})()
        else:
            options = self._new_options()
        if options.has_providers() and self._original is not None:
            options = copy_options(self._original)
        if not self.allows_cpu:
            entries = {**entries, NO_CPU: "0"}
        options = self._adjusted(options, entries, fields, on_cpu=True)
        return self._session(graph, options, [CPU], exclusive=False)

    def _session(self, graph: bytes | Path, options: Any, by_name: Any, exclusive: bool) -> Any:
        def make() -> Any:
            return InferenceSession(
                graph, options, by_name, enable_fallback=0, disabled_optimizers=self._optimizers_off
            )

        providers = [] if by_name == [CPU] else self.providers
        hidden = [name for each in providers for name in each.spec.hidden if name in os.environ]
        with TURN if exclusive or hidden else nullcontext():
            session = _without_variables(hidden, make) if hidden else make()
        session.exclusive = exclusive
        return session

    def _compilers(self) -> list[Provider]:
        """The providers that compiled code depends on. The CPU as a last resort is left out."""
        implied = self.providers[-1].name == CPU and self.first.name != CPU
        return self.providers[:-1] if implied else self.providers

    def _validate(self) -> None:
        for provider in self.providers:
            for key in provider.spec.refused:
                if provider.switches_on(key, self.options):
                    raise ConfigError(
                        f"The option {key} of {provider.name} is not supported: a captured graph "
                        "replays fixed addresses, and dynshape cannot bind this provider's memory. "
                        "Remove the option."
                    )
        if entry(self.options, "ep.context_enable") == "1":
            raise ConfigError(
                "ep.context_enable in sess_options would have every bucket write the same file. "
                "Remove it and pass cache_dir, which keeps an EPContext model for each bucket."
            )
        if self.options.optimized_model_filepath:
            warn(
                "optimized_model_filepath is ignored, since each bucket has a graph of its own. "
                "Pass dump_dir to see the graphs, or cache_dir to keep them."
            )
        if not self.allows_cpu and self.first.name == CPU:
            raise ConfigError(f"{NO_CPU} is set, but the provider is the CPU. Name another one.")
        plugins = [provider.name for provider in self.providers if provider.devices]
        if self.frozen and plugins and not self.options.has_providers():
            raise ConfigError(
                f"{plugins[0]} cannot be added to sess_options: a copy would lose the model's "
                f"custom operators, and the original is never modified. {_USE_A_FUNCTION}"
            )

    def _new_options(self) -> Any:
        if not self._copyable:
            return self._function() if self._function else self.options
        return native.SessionOptions() if self._original is None else copy_options(self._original)

    def _adjusted(
        self,
        options: Any,
        entries: Mapping[str, object],
        fields: Mapping[str, object],
        on_cpu: bool,
    ) -> Any:
        if options is self.options:
            return options
        shares = on_cpu and options.enable_cpu_mem_arena
        for key, default in (_DEFAULT_ENTRIES | (arena.entries() if shares else {})).items():
            set_entry(options, key, entry(options, key) or default)
        for key, value in entries.items():
            set_entry(options, key, value)
        for name, value in {"optimized_model_filepath": "", **fields}.items():
            setattr(options, name, value)
        return options

    def _attach(self, options: Any, settings: Mapping[str, ProviderOptions]) -> list[Any] | None:
        """Add plugins by device, since by name they are silently left out. Returns the rest."""
        completed = [(p, p.spec.complete(settings[p.name], p.devices)) for p in self.providers]
        if completed[-1][0].name == CPU and len(completed) > 1:
            completed.pop()  # It is implied, and naming it is an error if fallback is disabled.
        if not options.has_providers() and not any(p.devices for p in self.providers):
            return [(provider.name, values) for provider, values in completed]
        if options is self.options:
            return None
        present = options.has_providers()
        for provider, values in completed:
            prefix = provider.prefix
            if present:
                values = settings[provider.name]
            changed = {k: v for k, v in values.items() if entry(options, prefix + k) != v}
            if present:
                for key, value in changed.items():
                    set_entry(options, prefix + key, value)
            elif provider.devices:
                options.add_provider_for_devices(provider.devices, changed)
            elif provider.spec.takes_nodes:
                options.add_provider(provider.name, values)
        return None

    def _check_started(self, started: list[str]) -> None:
        """onnxruntime carries on without a provider whose libraries or options fail."""
        running = [provider.name for provider in self.providers if provider.is_among(started)]
        if self.first.name in running:
            return
        cause = (
            f"{self.first.name} is installed but did not start; onnxruntime's log says why. "
            "Check its options, driver and libraries."
        )
        if not running:
            raise ProviderError(cause)
        warn(f"{cause} Using {running[0]}.")


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """What differs between two results of `Factory.identity`, each as `name: old, now new`."""
    if isinstance(old, dict) and isinstance(new, dict):
        if old.get("name") != new.get("name"):
            return [f"provider: {old.get('name')}, now {new.get('name')}"]
        keys = sorted(old.keys() | new.keys())
        return [line for key in keys for line in differences(old.get(key), new.get(key), key)]
    if name == "providers" and isinstance(old, list) and isinstance(new, list):
        pairs: Iterable[Any] = zip_longest(old, new, fillvalue={})
        return [line for pair in pairs for line in differences(*pair)]
    before, after = ("not set" if value is None else value for value in (old, new))
    return [] if old == new else [f"{name}: {before}, now {after}"]


def _without_variables(names: list[str], make: Callable[[], Any]) -> Any:
    """Calls `make` while native code finds these variables empty. `os.environ` keeps them.

    A provider reads its variables when a session is made, and no option overrides them. They are
    emptied and not removed, since removing one moves others while native threads may read them.
    """
    try:
        for name in names:
            os.putenv(name, "")
        return make()
    finally:
        for name in names:
            os.putenv(name, os.environ.get(name, ""))


def _unpack(sess_options: Any) -> tuple[Any, Any]:
    """The options, and the function that makes more of them, if there is one."""
    if sess_options is None:
        return native.SessionOptions(), None
    options = sess_options() if callable(sess_options) else sess_options
    if not isinstance(options, native.SessionOptions):
        raise ConfigError(
            "sess_options must be an onnxruntime.SessionOptions, or a function that returns one, "
            f"not {type(options).__name__}."
        )
    makes_new = callable(sess_options) and sess_options() is not options
    return options, sess_options if makes_new else None


def _optimizer_names(given: Any) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [None]
    if given is not None and not all(isinstance(name, str) for name in names):
        raise ConfigError(f"disabled_optimizers must be a list of names, not {given!r}.")
    return [name for name in names if name]


def _can_add_again(provider: tuple[str, ProviderOptions]) -> bool:
    """Whether a provider found in the user's options is known in full by its name and settings."""
    name, _ = provider
    devices = [each for each in installation.plugin_devices(name) if each.ep_name == name]
    return name == CPU or (len(devices) == 1 and installation.REPORTS_PLUGIN_OPTIONS)


def _pickles(value: object) -> bool:
    with ignoring(pickle.PicklingError, AttributeError, TypeError):
        return bool(pickle.dumps(value))
    return False
