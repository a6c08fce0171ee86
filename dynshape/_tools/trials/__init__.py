"""Trying a model out: sizes and inputs that it accepts, and plain onnxruntime as the judge."""

from dynshape._tools.trials.compare import compared
from dynshape._tools.trials.inputs import Feeds, MadeUp, cropped
from dynshape._tools.trials.oracle import Oracle
from dynshape._tools.trials.sizes import Domain

__all__ = ["Domain", "Feeds", "MadeUp", "Oracle", "compared", "cropped"]
