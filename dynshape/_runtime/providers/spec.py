"""The ways in which execution providers differ. Each one's module fills in a `ProviderSpec`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from onnx import ModelProto

from dynshape._ir.target import Target

ProviderOptions = dict[str, str]
_EXACT = Target()


class Form(StrEnum):
    """How a compiled bucket is kept on disk."""

    CONTEXT = "context"  # The provider's compiled code, in an EPContext model.
    OPTIMIZED = "optimized"  # onnxruntime's optimised graph, with prepacked weights.
    STATIC = "static"  # Our static graph, beside the provider's own cache if it has one.


@dataclass(frozen=True)
class FolderOption:
    """A provider option that names a folder, which buckets must not share."""

    option: str
    switch: str | None = None
    # Options that name input files, which the provider looks for in that folder.
    files: tuple[str, ...] = ()

    def asked_for(self, settings: Mapping[str, str]) -> Path | None:
        """The folder that the user's settings would have the provider write to."""
        on = settings.get(self.switch) == "1" if self.switch else settings.get(self.option)
        return Path(settings.get(self.option, "")) if on else None

    def redirect(self, settings: ProviderOptions, folder: Path) -> ProviderOptions:
        home = Path(settings.get(self.option, "")).absolute()
        return (
            settings
            | {key: str(home / settings[key]) for key in self.files if settings.get(key)}
            | {self.option: str(folder)}
            | ({self.switch: "1"} if self.switch else {})
        )


def _best_device(devices: list[Any], settings: ProviderOptions) -> list[Any]:
    return sorted(devices, key=lambda each: each.device.type.name != "NPU")[:1]


@dataclass(frozen=True)
class ProviderSpec:
    name: str
    package: str | None = None
    module: str | None = None  # Of a plugin. It has `get_library_path`.
    only_on: str | None = None  # What a plugin is limited to, where the built-in provider is not.
    form: Form = Form.STATIC
    takes_nodes: bool = True
    compiles_for_host: bool = False  # Its code depends on this processor's instruction set.
    target: Target = _EXACT  # What it needs of repairs.
    own_cache: FolderOption | None = None
    own_dump: FolderOption | None = None
    # Variables that override its options, and those among them that move its cache.
    variables: tuple[str, ...] = ()
    cache_variables: tuple[str, ...] = ()
    # How it spells false and true, and the options for which "0" and "1" mean that.
    booleans: tuple[str, str] = ("0", "1")
    flags: tuple[str, ...] = ()
    refused: tuple[str, ...] = ()  # Switches that replay fixed addresses, ignoring the feeds.
    dropped: tuple[str, ...] = ()  # Options that would pad a second time.
    litter: tuple[str, ...] = ()  # Switches, on by default, that write to the current folder.
    choose_devices: Callable[[list[Any], ProviderOptions], list[Any]] = _best_device
    complete: Callable[[ProviderOptions, list[Any]], ProviderOptions] = lambda settings, devices: (
        settings
    )
    check_graph: Callable[[ModelProto], None] = lambda graph: None
