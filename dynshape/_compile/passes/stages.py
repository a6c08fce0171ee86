"""The parts that a model runs as. Most models are one static stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx import NodeProto

from dynshape._compile.ir.dependence import Dependence
from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._compile.ir.program import Program, nested
from dynshape._compile.ir.registry import Trait
from dynshape._plan.stage import Kept
from dynshape._plan.statistics import Statistic
from dynshape._plan.values import Requirement, SizeTensor
from dynshape._sizes import (
    Kind,
    Point,
    Size,
    Variable,
    all_dims,
    at_bucket,
    at_least,
    atom_of,
    is_padded,
    substitute,
    typical,
)


@dataclass(frozen=True, eq=False)
class Static:
    """A stage that is padded, and compiled once for each bucket."""

    program: Program
    inputs: Mapping[str, Fact]
    outputs: Mapping[str, Fact]
    requirements: Sequence[Requirement]
    extents: Sequence[Size]  # Every padded size of a tensor in it.
    # Set if `program` has no repairs. Only a repaired program knows how positions depend.
    repaired: Program | None = None
    kept: Kept | None = None  # With it, `program` has other outputs than the model.
    # One more output of `program`, which is 1 if the data fails a check. A node may also fail then.
    failure_flag: str = ""
    statistics: Sequence[Statistic] = ()  # Of its outputs.
    # The inputs that must hold no NaN, and those that must be finite.
    screened: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())

    @property
    def dependence(self) -> Mapping[str, set[Dependence]]:
        return (self.repaired or self.program).dependence

    @cached_property
    def dims(self) -> frozenset[str]:
        conditions = (requirement.condition for requirement in self.requirements)
        return self.program.dims | all_dims([*conditions, *self.extents])

    @cached_property
    def bucket_conditions(self) -> list[Size]:
        """All must hold for a bucket to serve a request: the graph is valid, and has room."""
        valid = (at_bucket(r.condition) for r in self.requirements if not r.real_only)
        roomy = (at_least(at_bucket(size), size) for size in self.extents if is_padded(size))
        return [condition for condition in dict.fromkeys([*valid, *roomy]) if condition != 1]

    def fits(self, real: Mapping[str, int], bucket: Mapping[str, int]) -> bool:
        return all(map(Point(real, bucket), self.bucket_conditions))

    def is_independent(self, dim: str) -> bool:
        """Whether a request can be cut along `dim`, and the results of its parts joined."""
        for fact in (*self.inputs.values(), *self.outputs.values()):
            if not isinstance(fact, Tensor):
                return False
            having = [size for size in fact.shape if dim in all_dims([size])]
            if len(having) > 1 or not all(isinstance(atom_of(n), Variable) for n in having):
                return False
        # The last part may have any size, so one position must be as good as many.
        single = {Variable(dim, Kind.REAL): 1}
        of_parts = (each.condition for each in self.requirements if not each.spares_parts)
        conditions = (each for each in of_parts if dim in all_dims([each]))
        fits = all(all(typical(substitute(each, single))) for each in conditions)
        # Each part would draw for itself the numbers that all positions are meant to share.
        draws = (step for step in nested(self.program.steps) if Trait.RANDOM in step.traits)
        return fits and dim not in self.dependence and all(dim in x.dependence for x in draws)

    @property
    def node_count(self) -> int:
        return len({step.origin for step in nested(self.program.steps)})


@dataclass(frozen=True, eq=False)
class Host:
    """Nodes that run as they are, at real sizes, on the CPU."""

    nodes: Sequence[NodeProto]
    inputs: Mapping[str, Fact]
    outputs: Mapping[str, Fact]
    sizes: Sequence[SizeTensor]  # Inputs that are computed from sizes.
    statistics: Sequence[Statistic] = ()  # Of its inputs.

    @property
    def node_count(self) -> int:
        return len(self.nodes)


AnalysedStage = Static | Host
