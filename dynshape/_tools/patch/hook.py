"""Replaces the constructor of onnxruntime's session while a patch or an install is active."""

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from dynshape._errors import warn
from dynshape._runtime import onnxruntime_module
from dynshape._tools.patch.opener import Opener, path_of

_Theirs: Any = onnxruntime_module().InferenceSession
_their_init = _Theirs.__init__


@dataclass(eq=False)
class _Block:
    opener: Opener
    outside: frozenset[int]  # The objects whose methods were running when it began.


_lock = threading.Lock()
_installed: Opener | None = None
_blocks: list[_Block] = []
# The objects that opened a model inside a block. If one of them opens another after the block, it
# loads its models on first use, and the user is warned.
_owners: WeakValueDictionary[int, Any] = WeakValueDictionary()


def set_installed(opener: Opener | None) -> Opener | None:
    """Returns the opener that was installed before."""
    global _installed
    before, _installed = _installed, opener
    _update()
    return before


@contextmanager
def block(opener: Opener) -> Iterator[None]:
    _blocks.append(entry := _Block(opener, frozenset(map(id, _callers()))))
    _update()
    try:
        yield
    finally:
        _blocks.remove(entry)
        _update()


def _update() -> None:
    # Replacing the name in the module would miss `from onnxruntime import InferenceSession`.
    with _lock:
        _Theirs.__init__ = _init if _installed or _blocks or _owners else _their_init


def _init(
    self: Any,
    path_or_bytes: Any,
    sess_options: Any = None,
    providers: Any = None,
    provider_options: Any = None,
    **others: Any,
) -> None:
    """Stands in for onnxruntime's constructor.

    Of the `others`, onnxruntime ignores those that it does not know, and none changes an answer.
    """
    arguments = {
        "sess_options": sess_options,
        "providers": providers,
        "provider_options": provider_options,
        "disabled_optimizers": others.pop("disabled_optimizers", None),
    }
    opener = _opener(path_or_bytes) if type(self) is _Theirs else None
    if not (opener and opener.open(self, path_or_bytes, arguments)):
        _their_init(self, path_or_bytes, **arguments, **others)


def _opener(model: Any) -> Opener | None:
    """The opener of the innermost block, or else the installed one."""
    for innermost in _blocks[-1:]:
        for caller in _callers():
            if id(caller) not in innermost.outside:
                with suppress(TypeError):  # Not everything can be referred to weakly.
                    _owners[id(caller)] = caller
        return innermost.opener
    if not _installed and (late := [each for each in _callers() if id(each) in _owners]):
        warn(
            f"{type(late[-1]).__name__} opened {path_of(model) or 'a model'} after the block of "
            "dynshape.patch had ended, so that one is not padded. For a library that opens its "
            "models on first use, call dynshape.install() instead."
        )
    _update()
    return _installed


def _callers() -> Iterator[Any]:
    """The objects of other packages whose methods are running, innermost first."""
    frame = inspect.currentframe()
    while frame:
        ours = frame.f_globals.get("__name__", "").partition(".")[0] == "dynshape"
        if not ours and frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back
