"""These tests use other libraries, which `make test-libraries` installs apart."""

import importlib
import os

import pytest


def library(name):
    """The module. Without it a test skips, unless this group is what is being run."""
    if os.environ.get("REQUIRE_LIBRARIES"):
        return importlib.import_module(name)
    return pytest.importorskip(name)
