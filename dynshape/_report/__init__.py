"""An analysis, as text and as data."""

from dynshape._report.explanation import Explanation, analyze, explain
from dynshape._report.notices import describe_stage, dispute, fallback_notice

__all__ = ["Explanation", "analyze", "describe_stage", "dispute", "explain", "fallback_notice"]
