"""Comparing padded runs with unpadded ones."""

from dynshape._verify.api import verify
from dynshape._verify.result import Verification

__all__ = ["Verification", "verify"]
