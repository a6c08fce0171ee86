"""Exact padding: the analysis of a graph, and its repair."""

from dynshape._compile.ir.facts import Fact, Opaque, Tensor
from dynshape._compile.ir.program import Program
from dynshape._compile.passes.analysis import Analysis, Constraints, analyse
from dynshape._compile.passes.signature import signature_of
from dynshape._compile.passes.stages import AnalysedStage, Host, Static
from dynshape._compile.passes.survey import Graph

__all__ = [
    "AnalysedStage",
    "Analysis",
    "Constraints",
    "Fact",
    "Graph",
    "Host",
    "Opaque",
    "Program",
    "Static",
    "Tensor",
    "analyse",
    "signature_of",
]
