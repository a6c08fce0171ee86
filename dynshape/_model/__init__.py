"""Loading a model: one normal form for the graph, with its weights left where they lie."""

from dynshape._model.load import load_model
from dynshape._model.model import Model

__all__ = ["Model", "load_model"]
