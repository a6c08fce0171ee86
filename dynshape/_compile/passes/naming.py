"""Names for the dims that the data decides."""

import itertools
import re

from dynshape._compile.passes.signature import is_placeholder
from dynshape._compile.passes.survey import Graph
from dynshape._plan.signature import Signature

# What exporters and ONNX's inference make up: unk__12, Rangeoutput_dim_0, u0, 2*s1.
_MADE_UP = re.compile(r"unk_.*|.*_dim_\d+|.*_o\d+_+d\d+|[su]\d+|.*\W.*")


class DataDims:
    """Names each dim as the model declares its axis, or else in the style of `range_length`."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self.by_place: dict[str, str] = {}  # By `tensor:axis`, which names a dim as well.
        self._graph = graph
        self._taken = {n for each in signature.inputs.values() for n in each.declared}

    def name(self, op: str, tensor: str, axis: int) -> str:
        if (place := f"{tensor}:{axis}") not in self.by_place:
            base = f"{op.lower()}_length"
            numbered = (f"{base}_{number}" for number in itertools.count(2))
            names = itertools.chain(self._declared(tensor, axis), [base], numbered)
            self.by_place[place] = next(name for name in names if name not in self._taken)
            self._taken.add(self.by_place[place])
        return self.by_place[place]

    def _declared(self, tensor: str, axis: int) -> list[str]:
        kind = self._graph.declared.get(tensor)
        names = [dim.dim_param for dim in kind.tensor_type.shape.dim] if kind else []
        return [
            n for n in names[axis : axis + 1] if not is_placeholder(n) and not _MADE_UP.fullmatch(n)
        ]
