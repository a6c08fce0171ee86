"""Everything that dynshape raises, warns with or logs through."""

import inspect
import logging
import re
import warnings

# Control characters but for the tab and the newline, and the marks that reorder text.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    r"""`text` with each character that a terminal would obey spelt out, as in `\x1b`.

    The names in a model may hold any character, so all text for people passes through here.
    """
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


class DynshapeError(Exception):
    """The base of every error that dynshape raises."""

    def __str__(self) -> str:
        return printable(super().__str__())


class ConfigError(DynshapeError, ValueError):
    """A setting, a model file or a data file cannot be used."""


class ShapeError(DynshapeError, ValueError):
    """A request fits neither the model nor the buckets. The session stays usable."""


class UnsafePaddingError(DynshapeError):
    """Padding cannot be made exact, and the caller asked for no slower route."""


class ProviderError(DynshapeError):
    """An execution provider is missing, or failed to compile or run a bucket."""


class DynshapeWarning(UserWarning):
    """Something works, but is slower or less exact than the caller may expect."""


def warn(message: str) -> None:
    """Warn, pointing at the first caller outside dynshape."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] == "dynshape":
        level, frame = level + 1, frame.f_back
    warnings.warn(printable(message), DynshapeWarning, stacklevel=level)


def logger(name: str) -> logging.Logger:
    """The logger of this name, whose messages are `printable`."""
    log = logging.getLogger(name)
    log.addFilter(_make_printable)
    return log


def _make_printable(record: logging.LogRecord) -> bool:
    if (message := record.getMessage()) != printable(message):
        record.msg, record.args = printable(message), ()
    if record.exc_info:
        record.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return True
