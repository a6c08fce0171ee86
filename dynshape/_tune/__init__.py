"""Chooses buckets from real traffic."""

from dynshape._tune.api import tune
from dynshape._tune.plot import Plot
from dynshape._tune.tuning import Tuning, as_json

__all__ = ["Plot", "Tuning", "as_json", "tune"]
