"""The sizes that requests had: read from a file or from memory."""

from dynshape._tools.traffic.columns import KnownDims
from dynshape._tools.traffic.reader import read_traffic
from dynshape._tools.traffic.traffic import InMemorySizes, Traffic, traffic_from_memory

__all__ = [
    "InMemorySizes",
    "KnownDims",
    "Traffic",
    "read_traffic",
    "traffic_from_memory",
]
