"""From the `providers` and `provider_options` arguments to providers that are really there."""

import hashlib
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dynshape._config.settings import provider_variable
from dynshape._config.target import Target
from dynshape._errors import ConfigError, ProviderError, logger, warn
from dynshape._runtime.options import entry
from dynshape._runtime.ort import CPU
from dynshape._runtime.providers import installation
from dynshape._runtime.providers.catalog import BUILT_IN, PLUGINS, UNKNOWN
from dynshape._runtime.providers.spec import ProviderOptions, ProviderSpec, given, is_on
from dynshape._signals import ignoring

log = logger(__name__)


class Unreported(dict[str, str]):
    """Stands for the options of an existing session, where its provider does not report them."""


@dataclass(frozen=True)
class Provider:
    name: str
    settings: ProviderOptions
    spec: ProviderSpec
    devices: list[Any]  # Those chosen, if it is a plugin.

    def is_among(self, names: list[str]) -> bool:
        """A plugin may add a suffix to its name, as in OpenVINOExecutionProvider.AUTO."""
        return self.name.partition(".")[0] in {name.partition(".")[0] for name in names}

    @property
    def prefix(self) -> str:
        """Of the session entries that stand for its options."""
        return f"ep.{self.name.lower()}."

    @property
    def device_id(self) -> int:
        return int(self.settings.get("device_id", 0))

    def switches_on(self, option: str | None, sess_options: Any) -> bool:
        return is_on(
            option and self.settings.get(option, entry(sess_options, self.prefix + option))
        )

    def captures(self, sess_options: Any) -> bool:
        if not (capture := self.spec.capture):
            return False
        return (
            self.switches_on(capture.option, sess_options)
            or is_on(capture.entry and entry(sess_options, capture.entry))
            or is_on(capture.variable and provider_variable(capture.variable))
        )

    @property
    def target(self) -> Target:
        """What it needs of repairs, with these options."""
        target = replace(self.spec.target, is_inexact=self.name != CPU)
        if target.saturates or not self.spec.in_halves(self.settings):
            return target
        # It turns an infinite constant into the largest half, but a sum may still be infinite.
        return replace(target, saturates=True, portable=True)

    def identity(self) -> dict[str, Any]:
        """What its compiled code depends on. Where it is installed is left out."""
        libraries = [each.ep_metadata["library_path"] for each in self.devices]
        home = f"{Path(libraries[0]).parent}{os.sep}" if libraries else ""
        spec = self.spec
        settings = {k: v for k, v in self.settings.items() if not spec.matters_at_run_time_only(k)}
        settings |= spec.complete(settings, self.devices)
        return {
            "name": self.name,
            "settings": {
                key: value.removeprefix(home)
                for key, value in settings.items()
                if value != spec.defaults.get(key, "")
            },
            "calibration": self._calibration_tables(),
            "variables": {name: provider_variable(name) for name in self.spec.variables},
            "version": installation.version_of(self.spec.package),
            "devices": [
                [each.ep_name, each.ep_metadata.get("version"), each.device.type.name]
                + ([] if each.device.type.name == "CPU" else [each.device.device_id])
                for each in self.devices
            ],
            "host": _instruction_sets() if self.spec.compiles_for_host else None,
        }

    def _calibration_tables(self) -> list[str]:
        """A hash of each file that the provider might take for its table."""
        files = filter(None, (given(self.settings, name) for name in self.spec.calibration))
        folders = ["", *filter(None, (given(self.settings, n) for n in self.spec.table_folders))]
        hashes = set()
        for folder, file in itertools.product(folders, files):
            with ignoring(OSError, ValueError):
                hashes.add(hashlib.sha256(Path(folder, file).read_bytes()).hexdigest()[:16])
        return sorted(hashes)


def parse(providers: Any, provider_options: Any) -> dict[str, Mapping[Any, Any]]:
    """The two arguments, in any form that onnxruntime takes, as options by provider name."""
    if providers is None:
        providers = []
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise ConfigError(f"providers must be a list, such as [{CPU!r}], not {providers!r}.")
    if provider_options is not None and providers:
        if not isinstance(provider_options, Sequence) or len(provider_options) != len(providers):
            raise ConfigError("provider_options must be a list with one dict for each provider.")
        providers = list(zip(providers, provider_options, strict=True))
    wanted: dict[str, Mapping[Any, Any]] = {}
    for item in providers:
        match item:
            case str(name):
                wanted.setdefault(name, {})
            case (str(name), Mapping() as options):
                wanted.setdefault(name, options)
            case _:
                raise ConfigError(
                    f"Each provider must be a name, or a name with a dict of options, not {item!r}."
                )
    return wanted


def resolve(wanted: dict[str, Mapping[Any, Any]]) -> list[Provider]:
    """The wanted providers that are available, in order. There is at least one."""
    wanted = wanted or {CPU: {}}
    present = [name for name in wanted if installation.is_available(name)]
    providers = {name: _provider(name, options) for name, options in wanted.items()}
    absent = [installation.explain_absence(name) for name in wanted if name not in present]
    if not present:
        raise ProviderError(absent[0])
    for explanation in absent:
        warn(f"{explanation}\nUsing {present[0]}.")
    return [providers[name] for name in present]


def spec_of(name: str) -> ProviderSpec:
    family = name.partition(".")[0]
    if family in PLUGINS and installation.plugin_devices(name):
        return PLUGINS[family]
    return BUILT_IN.get(family, UNKNOWN)


def _provider(name: str, options: Mapping[Any, Any]) -> Provider:
    devices, spec = installation.plugin_devices(name), spec_of(name)
    settings = {str(key): _spell(spec, key, value) for key, value in options.items()}
    settings = {spec.renamed.get(key, key): value for key, value in settings.items()}
    for key in settings.keys() & spec.dropped:
        log.info("Not passing %s to %s, since the inputs are already padded", key, name)
        del settings[key]
    if isinstance(options, Unreported):
        warn(
            f"onnxruntime does not report the options of {name}, so its defaults are used. "
            "To set options, create a dynshape.InferenceSession instead of wrapping a session."
        )
    return Provider(name, settings, spec, devices and spec.choose_devices(devices, settings))


def _spell(spec: ProviderSpec, key: str, value: object) -> str:
    text = json.dumps(value) if isinstance(value, Mapping) else str(value)
    is_boolean = text.lower() in ("false", "true") or (key in spec.flags and text in ("0", "1"))
    return spec.spell(is_on(text)) if is_boolean and spec.booleans else text


def _instruction_sets() -> list[str]:
    config: Any = np.show_config(mode="dicts")
    features = config.get("SIMD Extensions", {})
    return sorted([*features.get("baseline", []), *features.get("found", [])])
