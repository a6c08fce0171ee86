"""Everything that dynshape raises or warns with."""

import inspect
import warnings


class DynshapeError(Exception):
    """The base of every error that dynshape raises."""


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
    warnings.warn(message, DynshapeWarning, stacklevel=level)
