"""Exact padding: the analysis of a graph, and its repair."""

from dynshape._padding.analysis import Analysis, Wishes, analyse
from dynshape._padding.facts import Fact, Opaque, Tensor, blank
from dynshape._padding.program import Program
from dynshape._padding.signature import Shapes, Signature
from dynshape._padding.stages import Host, Stage, Static
from dynshape._padding.survey import Graph

__all__ = [
    "Analysis",
    "Fact",
    "Graph",
    "Host",
    "Opaque",
    "Program",
    "Shapes",
    "Signature",
    "Stage",
    "Static",
    "Tensor",
    "Wishes",
    "analyse",
    "blank",
]
