"""Arm's Compute Library."""

from dynshape._runtime.providers.spec import WORDS, ProviderSpec, names

SPECS = (ProviderSpec("ACLExecutionProvider", booleans=WORDS, flags=names("enable_fast_math")),)
