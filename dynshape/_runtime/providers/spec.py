"""The ways in which execution providers differ. Each has a `ProviderSpec`."""

from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from dynshape._config.settings import provider_variable
from dynshape._config.target import Target

ProviderOptions = dict[str, str]

DIGITS, WORDS = ("0", "1"), ("False", "True")
_EXACT = Target()


def is_on(text: str | None) -> bool:
    return (text or "").strip(" \"'").lower() in ("1", "true", "on", "enable", "enabled")


def any_on(*switches: str) -> Callable[[ProviderOptions], bool]:
    """Whether one of these options, or environment variables, is on."""
    return lambda settings: any(is_on(given(settings, name)) for name in switches)


def given(settings: ProviderOptions, name: str) -> str | None:
    """The value of an option, or of an environment variable if `name` starts with ORT_."""
    return provider_variable(name) if name.startswith("ORT_") else settings.get(name)


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


class Form(StrEnum):
    """How a compiled bucket is kept on disk."""

    CONTEXT = "context"  # The provider's compiled code, in an EPContext model.
    LINKED = "linked"  # The same, with one binary for several graphs. Only on request.
    OPTIMIZED = "optimized"  # onnxruntime's optimised graph, with prepacked weights.
    STATIC = "static"  # Our static graph, beside the provider's own cache if it has one.


@dataclass(frozen=True)
class FolderOption:
    """A provider option that names a folder, which buckets must not share."""

    option: str
    switch: str | None = None
    # Options that name input files, which the provider looks for in that folder.
    files: tuple[str, ...] = ()
    is_file: bool = False  # The option names one file, which keeps its name in the new folder.

    def asked_for(self, settings: Mapping[str, str]) -> Path | None:
        """The folder that the user's settings would have the provider write to."""
        on = is_on(settings.get(self.switch)) if self.switch else settings.get(self.option)
        path = Path(settings.get(self.option, ""))
        return (path.parent if self.is_file else path) if on else None

    def redirect(self, settings: ProviderOptions, folder: Path, on: str) -> ProviderOptions:
        home = Path(settings.get(self.option, "")).absolute()
        return (
            settings
            | {key: str(home / settings[key]) for key in self.files if settings.get(key)}
            | {self.option: str(folder / home.name if self.is_file else folder)}
            | ({self.switch: on} if self.switch else {})
        )


@dataclass(frozen=True)
class Capture:
    """The switches of graph capture. Any option can be given as a session entry as well."""

    option: str | None = None
    entry: str | None = None
    variable: str | None = None
    one_thread: bool = False  # Each thread that runs the graph would record it again.


def _best_device(devices: list[Any], settings: ProviderOptions) -> list[Any]:
    wanted = [
        each for each in devices if each.ep_options.get("device_id") == settings.get("device_id")
    ]
    return sorted(wanted or devices, key=lambda each: each.device.type.name != "NPU")[:1]


def _unchanged(settings: ProviderOptions, _: object) -> ProviderOptions:
    return settings


@dataclass(frozen=True)
class ProviderSpec:
    name: str

    # Where it comes from.
    package: str | None = None
    module: str | None = None  # Of a plugin. It has `get_library_path`.
    published: bool = True  # Whether pip can install the package.
    only_on: str | None = None  # What a plugin is limited to, where the built-in provider is not.
    choose_devices: Callable[[list[Any], ProviderOptions], list[Any]] = _best_device

    # Its options.
    booleans: tuple[str, str] | None = None  # How it spells false and true, if that is known.
    flags: frozenset[str] = frozenset()  # The options for which "0" and "1" mean those too.
    refused: tuple[str, ...] = ()  # Switches that replay fixed addresses, ignoring the feeds.
    dropped: frozenset[str] = frozenset()  # Options that would pad a second time.
    renamed: Mapping[str, str] = field(default_factory=dict)  # Another build's names for options.
    run_time: frozenset[str] = frozenset()  # Options that do not change its compiled code.
    defaults: Mapping[str, str] = field(default_factory=dict)  # Values that equal giving none.
    variables: tuple[str, ...] = ()  # They override its options, and change its compiled code.
    hidden: tuple[str, ...] = ()  # Variables that would make it pad a static graph a second time.
    calibration: tuple[str, ...] = ()  # The options and variables that name a calibration table.
    table_folders: tuple[str, ...] = ()  # The options and variables that say where the table is.
    complete: Callable[[ProviderOptions, list[Any]], ProviderOptions] = _unchanged
    # Adjusts them to the operators of one graph.
    fit_options: Callable[[ProviderOptions, Set[str]], ProviderOptions] = _unchanged

    # The graphs that it takes. `compiling/fitting.py` adjusts a graph to these flags.
    takes_nodes: bool = True
    target: Target = _EXACT  # What it needs of repairs.
    # Whether it computes in float16 with these options.
    in_halves: Callable[[ProviderOptions], bool] = lambda settings: False
    vector_scalars: bool = False  # It needs each scalar input as a vector of one element.
    widens_scalars: bool = False  # It may return a scalar output as a vector of one element.
    refuses_echoes: bool = False  # It loads no graph with nodes in which an input is an output.
    miscounts_inputs: bool = False  # After an input that no node reads, it feeds each one wrongly.
    # It leaves the inputs' quantisers and the outputs' dequantisers to the CPU on purpose.
    offloads_quantizers: bool = False
    most_foreign_nodes: int | None = None  # It takes no node of a graph with more that it lacks.

    # Its files.
    form: Form = Form.STATIC
    links: bool = False  # It can put several graphs into one binary, with one copy of the weights.
    compiles_for_host: bool = False  # Its code depends on this processor's instruction set.
    own_cache: FolderOption | None = None
    own_dump: FolderOption | None = None  # `dump_dir` turns it on.
    own_logs: tuple[FolderOption, ...] = ()  # Other files that it writes under fixed names.
    key_option: str | None = None  # It names the graph in its own cache.
    cache_variables: tuple[str, ...] = ()  # They move its own cache.
    litter: tuple[str, ...] = ()  # Switches, on by default, that write to the current folder.

    # How it runs.
    compiles_in_first_run: bool = False
    memory: str | None = None  # onnxruntime's name for its device, if arrays can be kept there.
    memory_of: str | None = None  # The provider that runs dynamic graphs there, if not this one.
    runs_in_place: bool = False  # An output may be bound to the memory of an input.
    exclusive: bool = False  # No two of its sessions may work at once.
    capture: Capture | None = None  # It needs fixed buffers, unless there is no `memory`.

    def matters_at_run_time_only(self, option: str) -> bool:
        """Whether code that was compiled without this option may be loaded with it."""
        folders = [each for each in (self.own_cache, self.own_dump) if each]
        return (
            option in self.run_time
            or option in self.litter
            or any(option in (each.option, each.switch) for each in folders)
        )

    def spell(self, value: bool) -> str:
        return (self.booleans or WORDS)[value]
