"""Comparing padded runs with unpadded ones."""

from dynshape._tools.verify.api import verify
from dynshape._tools.verify.result import Verification

__all__ = ["Verification", "verify"]
