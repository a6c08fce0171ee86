"""Run variable-shape ONNX models on back ends that want static shapes, with the same answers."""

from dynshape._errors import (
    ConfigError,
    DynshapeError,
    DynshapeWarning,
    ProviderError,
    ShapeError,
    UnsafePaddingError,
)
from dynshape._session import BucketStats, InferenceSession, Stats, Stream, wrap
from dynshape._tools.explain import analyze
from dynshape._tools.explain.explanation import Explanation
from dynshape._tools.export import export
from dynshape._tools.patch import install, patch, uninstall
from dynshape._tools.tune import tune
from dynshape._tools.tune.tuning import Tuning
from dynshape._tools.verify import verify
from dynshape._tools.verify.result import Verification

__version__ = "0.2.0"

__all__ = [
    "BucketStats",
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
    "export",
    "install",
    "patch",
    "tune",
    "uninstall",
    "verify",
    "wrap",
]
