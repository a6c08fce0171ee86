"""What padding does to a model, for people and for programs.

Each part of the report is a field of `Explanation`, which `api.explain` fills in from a plan.
"""

from dynshape._tools.explain.api import analyze
from dynshape._tools.explain.explanation import Explanation

__all__ = ["Explanation", "analyze"]
