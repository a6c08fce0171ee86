"""Exact padding: the analysis of a graph, and its repair."""

from dynshape._compile.ir.facts import Fact, Opaque, Tensor, blank
from dynshape._compile.ir.program import Program
from dynshape._compile.passes.analysis import Analysis, Constraints, analyse
from dynshape._compile.passes.recall import recalled
from dynshape._compile.passes.signature import Shapes, Signature
from dynshape._compile.passes.stages import Host, Stage, Static
from dynshape._compile.passes.survey import Archive, Graph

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
