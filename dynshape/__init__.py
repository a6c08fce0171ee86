"""Run variable-shape ONNX models on back ends that want static shapes, with the same answers."""

from dynshape._errors import (
    ConfigError,
    DynshapeError,
    DynshapeWarning,
    ProviderError,
    ShapeError,
    UnsafePaddingError,
)
from dynshape._export import export
from dynshape._patch import patch
from dynshape._report import Explanation, analyze
from dynshape._session import BucketStats, InferenceSession, Stats, wrap
from dynshape._tune import Tuning, tune
from dynshape._verify import Verification, verify

__version__ = "0.1.0"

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
    "Tuning",
    "UnsafePaddingError",
    "Verification",
    "analyze",
    "export",
    "patch",
    "tune",
    "verify",
    "wrap",
]
