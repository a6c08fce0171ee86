"""Gives the analysis, which knows nothing of onnxruntime, a way to evaluate constants."""

from dynshape._analysis import Graph
from dynshape._model import Model
from dynshape._runtime import evaluate


def graph_of(model: Model, saturates: bool = False) -> Graph:
    return Graph(model, evaluate, saturates)
