"""These tests use other libraries, which `make test-libraries` installs apart."""

import os

import pytest


def library(name):
    """The module. Without it a test skips, unless this group is what is being run."""
    if os.environ.get("REQUIRE_LIBRARIES"):
        return __import__(name, fromlist=["*"])
    return pytest.importorskip(name)
