"""From settings and an analysis to the bucket of each request."""

from dynshape._plan.plan import Plan
from dynshape._plan.policy import Policy, make_plan

__all__ = ["Plan", "Policy", "make_plan"]
