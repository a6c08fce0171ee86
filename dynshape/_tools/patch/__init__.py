"""Putting dynshape under libraries that create their own onnxruntime sessions."""

from dynshape._tools.patch.api import install, patch, uninstall

__all__ = ["install", "patch", "uninstall"]
