"""Exact padding: the analysis of a graph, and its repair."""

from dynshape._analysis.analysis import Analysis, Constraints, analyse
from dynshape._analysis.recall import recalled
from dynshape._analysis.signature import Shapes, Signature
from dynshape._analysis.stages import Host, Stage, Static
from dynshape._analysis.survey import Archive, Graph
from dynshape._ir.facts import Fact, Opaque, Tensor, blank
from dynshape._ir.program import Program

__all__ = [
    "Analysis",
    "Archive",
    "Constraints",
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
    "analyse",
    "blank",
    "recalled",
]
