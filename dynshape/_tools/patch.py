"""Putting dynshape under libraries that create their own onnxruntime sessions."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from dynshape._config.settings import Setting, from_argument
from dynshape._errors import ConfigError, warn
from dynshape._plan.selection import select
from dynshape._runtime import onnxruntime_module
from dynshape._session import InferenceSession

_Theirs: Any = onnxruntime_module().InferenceSession
_original_init = _Theirs.__init__
_KEYWORDS = [*inspect.signature(InferenceSession).parameters][1:]

_lock = threading.Lock()
_active: list[tuple[dict[str, Any], list[InferenceSession]]] = []


class PatchedSession(InferenceSession, _Theirs):  # type: ignore[misc]
    """Still an onnxruntime session to `isinstance`, since libraries check."""

    def _settings(self, settings: tuple[Setting, ...]) -> tuple[Setting, ...]:
        """A library may load several models, and each has only some of the dims."""
        return tuple(replace(setting, optional=True) for setting in settings)


@contextmanager
def patch(**keywords: Any) -> Iterator[list[InferenceSession]]:
    """Within the block, each new `onnxruntime.InferenceSession` is a dynshape session.

    It takes the keywords of `InferenceSession`. `sess_options` and `providers`, if given, replace
    the library's. The block gets a list of the sessions so far, which keep working after it.
    """
    if unknown := keywords.keys() - _KEYWORDS:
        raise ConfigError(f"patch takes {', '.join(_KEYWORDS)}; not {min(unknown)}.")
    settings = from_argument(keywords.get("dims"))
    sessions: list[InferenceSession] = []
    entry = keywords, sessions
    with _lock:
        _active.append(entry)
        # Replacing the name in the module would miss `from onnxruntime import InferenceSession`.
        _Theirs.__init__ = _init
    try:
        yield sessions
    finally:
        with _lock:
            _active[:] = [each for each in _active if each is not entry]
            if not _active:
                _Theirs.__init__ = _original_init
    if not sessions:
        warn("No onnxruntime session was created inside dynshape.patch, so nothing is padded.")
    for setting in settings if sessions else ():
        if not any(_has(session, setting) for session in sessions):
            dims = {name for session in sessions for name in session._plan.analysis.verdicts}
            raise ConfigError(
                f"{setting.where} selects no dim of the models that were loaded inside "
                f"dynshape.patch. Their dims are {', '.join(sorted(dims)) or 'all fixed'}."
            )


def _has(session: InferenceSession, setting: Setting) -> bool:
    analysis = session._plan.analysis
    return setting.key in analysis.free or bool(select(analysis.signature, [setting])[0])


def _init(
    self: Any,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **others: Any,
) -> None:
    innermost = _active[-1:]
    if type(self) is not _Theirs or not innermost:
        _original_init(self, path_or_bytes, sess_options, providers, provider_options, **others)
        return
    if unknown := [name for name, value in others.items() if value and name != "enable_fallback"]:
        raise ConfigError(f"A session inside dynshape.patch cannot take {unknown[0]}.")
    ((keywords, sessions),) = innermost
    arguments = {"sess_options": sess_options}
    if "providers" not in keywords:
        arguments |= {"providers": providers, "provider_options": provider_options}
    self.__class__ = PatchedSession
    InferenceSession.__init__(self, path_or_bytes, **(arguments | keywords))
    sessions.append(self)
