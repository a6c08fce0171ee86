"""Gives the analysis, which knows nothing of onnxruntime, a way to evaluate constants."""

from dataclasses import replace

from dynshape._compile.passes import Archive, Graph
from dynshape._config.target import ANY_PROVIDER, Target
from dynshape._model import Model
from dynshape._runtime import VERSION
from dynshape._runtime.compiling import evaluate


def graph_of(model: Model, target: Target = ANY_PROVIDER, archive: Archive | None = None) -> Graph:
    return Graph(model, evaluate, replace(target, release=VERSION), archive)
