"""`dynshape.patch` and `install`: dynshape under libraries that open their own sessions."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar

from dynshape._errors import ConfigError, warn
from dynshape._session import InferenceSession
from dynshape._tools.patch import hook
from dynshape._tools.patch.opener import Models, Opener

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def patch(*, models: Models | None = None, **keywords: Any) -> "Patch":
    """Within the block, each new `onnxruntime.InferenceSession` is a dynshape session.

    It takes the keywords of `InferenceSession`. `sess_options` and `providers`, if given, replace
    the library's. `models` maps patterns of file names to keywords for those models alone, or to
    None to leave them to onnxruntime. The block gets a list of the sessions so far, which keep
    working after it.

    >>> with dynshape.patch(dims={"length": 8}) as sessions:
    ...     session = onnxruntime.InferenceSession("centre.onnx")
    >>> sessions == [session], isinstance(session, dynshape.InferenceSession)
    (True, True)
    """
    return Patch(Opener(keywords, models))


def install(*, models: Models | None = None, **keywords: Any) -> list[InferenceSession]:
    """`patch` for the rest of the process, in place of any earlier `install`.

    Returns the list to which each session is added as it is opened.

    >>> sessions = dynshape.install(dims={"length": 8})
    >>> session = onnxruntime.InferenceSession("centre.onnx")
    >>> dynshape.uninstall()
    >>> sessions == [session]
    True
    """
    opener = Opener(keywords, models)
    hook.set_installed(opener)
    return opener.sessions


def uninstall() -> None:
    """Undo `install`, and warn of settings that had no effect. Its sessions keep working."""
    if opener := hook.set_installed(None):
        for message in (
            *opener.unused_dims(),
            *opener.unused_variables(),
            *opener.unused_patterns(),
        ):
            warn(message)


class Patch(AbstractContextManager[list[InferenceSession]]):
    """What `patch` returns: a context manager or a decorator, which warns if it is dropped."""

    def __init__(self, opener: Opener) -> None:
        self._opener = opener
        self._entered: list[AbstractContextManager[list[InferenceSession]]] = []
        self._used = False

    def __enter__(self) -> list[InferenceSession]:
        self._used = True
        self._entered.append(_block(self._opener))
        return self._entered[-1].__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._entered.pop().__exit__(*error)

    def __call__(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        self._used = True
        return _block(self._opener)(function)

    def __del__(self) -> None:
        if not self._used:
            warn(
                "dynshape.patch() does nothing until it is entered. Write `with dynshape.patch():`"
                ", or call dynshape.install() to cover the rest of the process."
            )


@contextmanager
def _block(template: Opener) -> Iterator[list[InferenceSession]]:
    opener = template.fresh()
    with hook.block(opener):
        yield opener.sessions
    if not opener.seen:
        warn(
            "No onnxruntime session was created inside dynshape.patch, so nothing is padded. If "
            "the library opens its models on first use, call dynshape.install() instead."
        )
    for message in (*opener.unused_variables(), *opener.unused_patterns()):
        warn(message)
    for message in opener.unused_dims():
        raise ConfigError(message)
