"""Chooses buckets from real traffic."""

from dynshape._tools.tune.api import tune
from dynshape._tools.tune.plot import Plot
from dynshape._tools.tune.tuning import Tuning, as_json

__all__ = ["Plot", "Tuning", "as_json", "tune"]
