"""Which keywords each of a library's models gets, and which of them had no effect."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from dynshape._compile.planning.selection import select
from dynshape._config.policy import Policy
from dynshape._config.settings import Environment, Setting, from_argument, from_combinations
from dynshape._errors import ConfigError
from dynshape._session import InferenceSession, executor_of

Models = Mapping[str, Mapping[str, Any] | None]

_KEYWORDS = [
    name
    for name, parameter in inspect.signature(InferenceSession).parameters.items()
    if parameter.default is not parameter.empty
]


class PatchedSession(InferenceSession):
    """A session that ignores settings for dims that its model lacks.

    A library may load several models, and each has only some of the dims that are named.
    """

    def _adjusted(self, policy: Policy) -> Policy:
        return policy.optional()


@dataclass
class _Group:
    """The keywords of all models, or of one pattern, and the sessions that took each."""

    keywords: Mapping[str, Any]
    where: str
    takers: dict[str, list[InferenceSession]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.keywords, Mapping):
            raise ConfigError(f"{self.where} holds keywords, such as {{'dims': ...}}, or None.")
        if unknown := [name for name in self.keywords if name not in _KEYWORDS]:
            raise ConfigError(f"{self.where} takes {', '.join(_KEYWORDS)}; not {unknown[0]}.")
        self.keywords = {  # Every session reads them.
            name: [*value] if isinstance(value, Iterator) else value
            for name, value in self.keywords.items()
        }
        combinations = from_combinations(self.keywords.get("buckets"))
        self.settings = {
            "dims": from_argument(self.keywords.get("dims")),
            "buckets": tuple(setting for each in combinations for setting in each),
        }

    def unused(self) -> list[str]:
        messages = []
        for keyword, settings in self.settings.items():
            unused, dims = _unused(settings, self.takers.get(keyword, []))
            messages += [
                f"{setting.where} selects no dim of the models that were opened under "
                f"{self.where}. Their dims are {dims}."
                for setting in unused
            ]
        return messages


def _unused(
    settings: Sequence[Setting], sessions: list[InferenceSession]
) -> tuple[list[Setting], str]:
    """The settings that select no dim in any of these sessions, and the dims that those have."""
    if not settings:
        return [], ""
    plans = [executor_of(session).plan for session in sessions]
    cases = [case for plan in plans for case in plan.cases]
    signatures = [plan.signature for plan in plans]
    dims = ", ".join(sorted({name for each in signatures for name in each.dims}))
    unused = [
        setting
        for setting in (settings if cases else ())
        if not any(setting.key in each.free for each in cases)
        if not any(select(each, [setting])[0] for each in signatures)
    ]
    return unused, dims or "all fixed"


class Opener:
    """Turns onnxruntime's new sessions into dynshape's."""

    def __init__(self, keywords: Mapping[str, Any], models: Models | None) -> None:
        self._shared, self._models = _Group(keywords, "patch or install"), models or {}
        if not isinstance(self._models, Mapping) or not all(
            isinstance(pattern, str) and PurePath(pattern).parts for pattern in self._models
        ):
            raise ConfigError(
                "models maps patterns of file names to keywords, such as "
                f"{{'*_det*.onnx': {{'dims': ...}}}}; got {models!r}."
            )
        self._groups = {
            pattern: _Group(own, f"models[{pattern!r}]")
            for pattern, own in self._models.items()
            if own is not None
        }
        self.sessions: list[InferenceSession] = []
        self._variables: tuple[Setting, ...] = ()
        self.seen: list[str | None] = []  # The path of each model, or None for one in bytes.

    def fresh(self) -> "Opener":
        return Opener(self._shared.keywords, self._models)

    def open(self, session: Any, model: Any, arguments: dict[str, Any]) -> bool:
        """Initialise onnxruntime's blank `session` as ours, unless its model is to be left alone.

        `arguments` are those that the library gave.
        """
        self.seen.append(path := path_of(model))
        pattern = self._pattern(path)
        if pattern and pattern not in self._groups:
            return False
        own = self._groups.get(pattern or "", self._shared)
        for keywords in (self._shared.keywords, own.keywords):
            if "providers" in keywords:
                arguments = arguments | {"provider_options": None}  # They were for others.
            arguments = arguments | dict(keywords)
        session.__class__ = PatchedSession
        InferenceSession.__init__(session, model, **arguments)
        self.sessions.append(session)
        self._variables = Environment.read().settings
        for keyword in own.settings:
            giver = own if keyword in own.keywords else self._shared
            giver.takers.setdefault(keyword, []).append(session)
        named = sum(map(len, own.settings.values()))
        if pattern and (unused := own.unused()) and len(unused) == named:
            raise ConfigError(unused[0])  # Under `install`, no end of a block would report it.
        return True

    def unused_dims(self) -> Iterator[str]:
        for group in (self._shared, *self._groups.values()):
            yield from group.unused()

    def unused_variables(self) -> Iterator[str]:
        """Messages for the environment variables that selected no dim.

        A lone session refuses such a variable at once, but here it may be meant for a later model.
        """
        required = [setting for setting in self._variables if not setting.optional]
        unused, dims = _unused(required, self.sessions)
        for setting in unused:
            key = setting.key
            fault = f"is dynamic on axis {key}" if isinstance(key, int) else f"has the dim {key!r}"
            yield (
                f"{setting.where} has no effect: no input of the models that were opened {fault}. "
                f"Their dims are {dims}."
            )

    def unused_patterns(self) -> Iterator[str]:
        used = set(map(self._pattern, self.seen))
        names = dict.fromkeys(PurePath(path).name if path else "bytes" for path in self.seen)
        for pattern in self._models if self.seen else ():
            if pattern not in used:
                yield f"models[{pattern!r}] applies to none of those opened: {', '.join(names)}."

    def _pattern(self, path: str | None) -> str | None:
        return next((each for each in self._models if path and PurePath(path).match(each)), None)


def path_of(model: Any) -> str | None:
    return os.fspath(model) if isinstance(model, str | os.PathLike) else None
