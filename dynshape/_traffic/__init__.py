"""The sizes that requests had: counted in memory, saved as CSV and read back."""

from dynshape._traffic.recorder import Recorder

__all__ = ["Recorder"]
