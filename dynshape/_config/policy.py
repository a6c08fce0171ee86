"""What a session was asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dynshape._config.buckets import parse_size
from dynshape._config.settings import Combination, Setting
from dynshape._config.state import StateNames
from dynshape._errors import ConfigError

_CHOICES = {
    "while_compiling": ("wait", "cpu"),
    "padding": ("exact", "strict", "plain"),
    "overflow": ("split", "grow", "error"),
}


@dataclass(frozen=True)
class Policy:
    settings: tuple[Setting, ...] = ()
    padding: str = "exact"
    overflow: str = "split"
    pad_values: Mapping[str, Any] = field(default_factory=dict)
    max_loaded: int | None = None
    combinations: tuple[Combination, ...] = ()
    while_compiling: str = "wait"
    merge: bool = False
    check: bool = True  # Each graph checks itself on its device.
    allows_cpu: bool = True
    adapts: bool = True  # If not, adaptive dims take the ladder of "auto".
    state: StateNames = field(default_factory=StateNames)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise ConfigError(
                    f"{name} is one of {', '.join(map(repr, choices))}; got {value!r}."
                )
        for name in ("merge", "check"):
            if not isinstance(value := getattr(self, name), bool):
                raise ConfigError(f"{name} is True or False; got {value!r}.")
        if self.max_loaded is not None:
            object.__setattr__(self, "max_loaded", parse_size(self.max_loaded, "max_loaded"))
        if not isinstance(self.pad_values, Mapping):
            raise ConfigError(f"pad_values maps input names to values; got {self.pad_values!r}.")
        if self.pad_values and self.padding != "plain":
            raise ConfigError(
                "pad_values needs padding='plain'. Exact padding gives the same answer whatever "
                "the padding holds, so leave pad_values out."
            )

    def optional(self) -> "Policy":
        """A copy that ignores unknown dims, for one of several models that share the settings."""

        def lenient(settings: tuple[Setting, ...]) -> tuple[Setting, ...]:
            return tuple(replace(setting, optional=True) for setting in settings)

        combinations = tuple(map(lenient, self.combinations))
        state = replace(self.state, optional=True)
        return replace(
            self, settings=lenient(self.settings), combinations=combinations, state=state
        )
