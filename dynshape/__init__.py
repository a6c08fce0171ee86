"""Run variable-shape ONNX models on back ends that want static shapes, with the same answers."""

import importlib
from typing import TYPE_CHECKING

from dynshape._errors import (
    ConfigError,
    DynshapeError,
    DynshapeWarning,
    ProviderError,
    ShapeError,
    UnsafePaddingError,
)
from dynshape._session import BucketStats, InferenceSession, Stats, Stream, wrap

if TYPE_CHECKING:
    from dynshape._bundle.report import Bundle
    from dynshape._tools.build import build
    from dynshape._tools.explain import analyze
    from dynshape._tools.explain.explanation import Explanation
    from dynshape._tools.export import export
    from dynshape._tools.patch import install, patch, uninstall
    from dynshape._tools.tune import tune
    from dynshape._tools.tune.tuning import Tuning
    from dynshape._tools.verify import verify
    from dynshape._tools.verify.result import Verification

__version__ = "0.3.0"

__all__ = [
    "BucketStats",
    "Bundle",
    "ConfigError",
    "DynshapeError",
    "DynshapeWarning",
    "Explanation",
    "InferenceSession",
    "ProviderError",
    "ShapeError",
    "Stats",
    "Stream",
    "Tuning",
    "UnsafePaddingError",
    "Verification",
    "analyze",
    "build",
    "export",
    "install",
    "patch",
    "tune",
    "uninstall",
    "verify",
    "wrap",
]

# The tools are imported on first use. A device that only runs a bundle may lack the onnx package.
_TOOLS = {
    "Bundle": "_bundle.report",
    "Explanation": "_tools.explain.explanation",
    "Tuning": "_tools.tune.tuning",
    "Verification": "_tools.verify.result",
    "analyze": "_tools.explain",
    "build": "_tools.build",
    "export": "_tools.export",
    "install": "_tools.patch",
    "patch": "_tools.patch",
    "tune": "_tools.tune",
    "uninstall": "_tools.patch",
    "verify": "_tools.verify",
}

if not TYPE_CHECKING:  # Type checkers would take any misspelt name for a tool.

    def __getattr__(name):
        if name not in _TOOLS:
            raise AttributeError(f"module 'dynshape' has no attribute {name!r}")
        return getattr(importlib.import_module(f"dynshape.{_TOOLS[name]}"), name)

    def __dir__():
        return [*__all__, *(name for name in globals() if name.startswith("_"))]
