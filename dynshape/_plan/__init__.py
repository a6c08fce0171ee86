"""A plan: all that the executor knows of a model, as plain data with one JSON form.

    Plan    the model's inputs and outputs, its state, and its cases
    Case    the requests that one analysis covers: what they require, their buckets, the stages
    Stage   a graph for each bucket: its ports, size inputs, guards, and how to cut along each dim

Nothing here imports `onnx` or the compiler. A plan names its graphs by keys, and holds none.
"""

from dynshape._plan.case import Case, Change, Condition, Path
from dynshape._plan.plan import Plan
from dynshape._plan.signature import Dims, Shapes, Signature
from dynshape._plan.stage import Stage
from dynshape._plan.values import Guard, Port

__all__ = [
    "Case",
    "Change",
    "Condition",
    "Dims",
    "Guard",
    "Path",
    "Plan",
    "Port",
    "Shapes",
    "Signature",
    "Stage",
]
