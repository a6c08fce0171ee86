"""The sizes that requests had: counted in memory, saved as CSV and read back."""

from dynshape._traffic.columns import KnownDims
from dynshape._traffic.reader import read_traffic
from dynshape._traffic.recorder import Recorder
from dynshape._traffic.traffic import InMemorySizes, Traffic, traffic_from_memory

__all__ = [
    "InMemorySizes",
    "KnownDims",
    "Recorder",
    "Traffic",
    "read_traffic",
    "traffic_from_memory",
]
