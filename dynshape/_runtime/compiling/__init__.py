"""The part of the runtime that needs a model and the `onnx` package. A bundle never imports it."""

from dynshape._runtime.compiling.adopt import Adopted, adopt
from dynshape._runtime.compiling.backend import Backend
from dynshape._runtime.compiling.initializers import load_as_configured
from dynshape._runtime.compiling.weights import evaluate, reference

__all__ = ["Adopted", "Backend", "adopt", "evaluate", "load_as_configured", "reference"]
