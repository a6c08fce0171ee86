"""The `state` argument: which outputs a model wants back as which inputs."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

from dynshape._errors import ConfigError

_FORMS = (
    "Give 'auto' or False, or map inputs to outputs, such as {'past_key_values.*': 'present.*'}"
)

# The names that Optimum and onnxruntime-genai export.
_USUAL = (
    ("past_key_values.*", "present.*"),
    ("past_key_*", "present_key_*"),
    ("past_value_*", "present_value_*"),
    ("past_conv.*", "present_conv.*"),
)

# Optimum's merged decoders must be told whether their cache holds anything yet.
CACHE_SWITCH = "use_cache_branch"
# A stream supplies these two as well, to a step that leaves them out.
MASK, POSITIONS = "attention_mask", "position_ids"


@dataclass(frozen=True)
class StateNames:
    """Patterns for an input and its output, in which each * stands for the same text in both."""

    patterns: tuple[tuple[str, str], ...] = ()
    optional: bool = False  # Whether a model without such names simply has no state.
    pinned: Mapping[str, str | None] | None = None  # What they matched in the whole model.
    is_auto: bool = False  # The names are only hints, and the graph decides.
    # Whether state is copied in and out, in the graphs of a model with none.
    is_copied: bool = False

    @classmethod
    def of(cls, value: object) -> Self:
        """Read 'auto', False, a mapping, or text such as `past.*=present.*;state=stateN`."""
        if isinstance(value, cls):
            return value
        if value is None or value is False:
            return cls()
        if isinstance(value, str) and value.strip().lower() in ("auto", "off"):
            return cls(_USUAL, True, is_auto=True) if "auto" in value.lower() else cls()
        if isinstance(value, str) and "=" in value:
            entries = (entry.partition("=") for entry in value.split(";") if entry.strip())
            value = {source.strip(): result.strip() for source, _, result in entries}
        if not isinstance(value, Mapping):
            raise ConfigError(f"state: {value!r} does not name any state. {_FORMS}.")
        for pair in value.items():
            if not all(isinstance(name, str) and name for name in pair):
                raise ConfigError(f"state: {pair[0]!r} and {pair[1]!r} must be names. {_FORMS}.")
            if pair[0].count("*") != pair[1].count("*"):
                raise ConfigError(f"state: {pair[0]!r} and {pair[1]!r} need as many * each.")
        return cls(tuple(value.items()))

    def among(self, inputs: Collection[str], outputs: Collection[str]) -> dict[str, str | None]:
        """The output of each state input. None is for one that the model reads and never returns.

        A decoder with a cache for cross-attention has such inputs.
        """
        if self.pinned is not None:  # A branch of the model may lack some of its inputs.
            return {name: output for name, output in self.pinned.items() if name in inputs}
        pairs: dict[str, str | None] = {}
        for source, result in self.patterns:
            found = {}
            pattern = re.compile("(.*)".join(map(re.escape, source.split("*"))), re.DOTALL)
            for match in filter(None, map(pattern.fullmatch, inputs)):
                texts = zip(result.split("*"), (*match.groups(), ""), strict=True)
                name = "".join(fixed + free for fixed, free in texts)
                found[match.string] = name if name in outputs else None
            if any(found.values()):
                pairs |= {name: output for name, output in found.items() if not pairs.get(name)}
            elif not self.optional:
                side, text, names = (
                    ("output", result, outputs) if found else ("input", source, inputs)
                )
                raise ConfigError(f"state: no {side} is {text!r}. The {side}s are {[*names]}.")
        return {name: pairs[name] for name in inputs if name in pairs}
