"""A model's own nodes, with what the padding rules know of them: shapes, and dependence."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

from onnx import NodeProto, helper

from dynshape._compile.ir.dependence import POINTWISE
from dynshape._compile.ir.facts import FINITE, Leak, Tensor, scalars
from dynshape._compile.ir.inference import captures, reads
from dynshape._compile.ir.program import Step, nested
from dynshape._compile.ir.registry import MICROSOFT, Trait, is_random, operator_of
from dynshape._compile.passes import Constraints, Graph, signature_of
from dynshape._compile.passes.analysis import settled
from dynshape._compile.passes.magnitudes import Magnitudes
from dynshape._compile.passes.state import stands_for_unchanged
from dynshape._compile.passes.walk import origin_of
from dynshape._errors import ConfigError
from dynshape._model.traverse import subgraphs
from dynshape._plan.values import LARGEST_INPUT, Origin, Requirement
from dynshape._sizes import Scalar, Size, all_dims, dim, product, summands

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")

_MOST_CHEAP_ELEMENTS = 1 << 16

# The positions from a start to a stop, along an axis of a tensor.
TensorSlice = tuple[str, int, Size, Size]


class Unproven(Exception):
    """The proof fails here. The text says why, in the user's words."""


def reason_of(error: Exception) -> str:
    """The reason to show for one of `FAILURES`. Even a bug in a proof must not stop the model."""
    if isinstance(error, Unproven):
        return str(error)
    return f"dynshape's own proof failed, which is worth reporting: {error!r}"


FAILURES = (Unproven, Leak, LookupError, ValueError, TypeError, ArithmeticError, RecursionError)


def kind_of(node: NodeProto | None) -> str:
    """The operator, with its domain unless that is the default one or has the same quantiser."""
    if node is None:
        return ""
    if node.domain == MICROSOFT and node.op_type in QUANTIZERS:
        return node.op_type
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


class Flow:
    """One branch of a model, walked with every dim padded, whatever the session's settings are.

    `state` pairs the whole model's state inputs with their outputs. All that is known here holds
    for the requests that meet `requirements`.
    """

    def __init__(
        self, graph: Graph, state: Mapping[str, str | None], witness: Mapping[str, int] | None
    ) -> None:
        self.graph, self.pairs = graph, state
        self.signature = signature_of(graph.proto)
        # State with no outputs ties the context to the cache, and leaves no cache in parts.
        constraints = Constraints(state=dict.fromkeys(state), witness=witness)
        survey, self.sizes = settled(graph, self.signature, constraints, past_leaks=True)
        # Some exporters slice their mask to the context, so it need only be long enough. It is
        # taken to fit exactly, which is checked for each request like all else about its shapes.
        self.loose_contexts: list[str] = []
        if follows := dict(_contexts(survey.requirements(), self.signature.dims)):
            constraints = replace(constraints, follows=follows)
            with suppress(ConfigError):  # No formula can spell some names.
                survey, self.sizes = settled(graph, self.signature, constraints, past_leaks=True)
                self.loose_contexts = list(follows)
        self.facts, self._survey = survey.facts, survey
        self.makers = {name: node for node in graph.nodes for name in node.output if name}
        program = survey.builder.program(survey.inputs, survey.facts, survey.facts)
        self._shown = {each.name: each.shown for each in program.size_tensors}
        self._steps: dict[Origin, list[Step]] = defaultdict(list)
        for step in nested(survey.builder.steps):
            self._steps[step.origin].append(step)

    @cached_property
    def state(self) -> dict[str, str]:
        """The state inputs that this branch reads and changes, with their outputs."""
        return {
            name: output
            for name, output in self.pairs.items()
            if output and name in self.signature.inputs and not self.is_constant(name)
        }

    @cached_property
    def requirements(self) -> tuple[Requirement, ...]:
        """Those on the inputs' dims. No proof relies on the size of a dim that the data decides."""
        unique = {each.condition: each for each in self._survey.requirements()[::-1]}
        return tuple(each for size, each in unique.items() if self.has_input_dims([size]))[::-1]

    def computable(self, without: Collection[str] = ()) -> dict[str, bool]:
        """The tensors that the host can compute with no state, and whether it can do so cheaply."""
        found = {name: True for name in self.signature.inputs if name not in self.pairs}
        for name, x in self.graph.constants.items():
            found[name] = isinstance(x, Tensor) and product(x.shape) in range(_MOST_CHEAP_ELEMENTS)
        for node, names in zip(self.graph.nodes, self.graph.reads, strict=True):
            is_barred = is_random(node, self.facts) or any(name in without for name in node.output)
            if all(name in found for name in names) and not is_barred:
                is_cheap = Trait.HEAVY not in self.traits(node) and all(found[n] for n in names)
                found |= dict.fromkeys(node.output, is_cheap)
            found |= {name: True for name in node.output if self.value(name) is not None}
        return found

    @property
    def guesses_sizes(self) -> bool:
        """Whether a size that the data decides was taken to equal those of the inputs."""
        return not self.sizes.keys() >= {*self._survey.data_dims.values()}

    def only_required_by(self, origins: Collection[Origin]) -> set[Size]:
        """The conditions that no other nodes assume."""
        every = self._survey.builder.requirements
        others = {each.condition for each in every if each.origin not in origins}
        return {each.condition for each in every} - others

    def has_picked(self, node: NodeProto) -> bool:
        """Whether sizes choose a branch in this node, of which only one side was walked."""
        return origin_of(node) in self._picking and any(subgraphs(node))

    @cached_property
    def _picking(self) -> set[Origin]:
        return {each.origin for each in self._survey.builder.requirements if each.picks_branch}

    def is_suspect(self, name: str) -> bool:
        """Whether a tensor may hold NaN or infinity, though the inputs hold ordinary numbers."""
        x = self.tensor(name)
        may_overflow = x.dtype == "float16" and (x.span or FINITE) == FINITE
        return may_overflow or x.name in self._survey.builder.suspects

    def magnitudes(self, checked: Collection[str]) -> Magnitudes:
        """Those of all tensors, if the host has `checked` these inputs and no others."""

        def given(name: str) -> float:
            return LARGEST_INPUT if name in checked else self.graph.weights.largest(name)

        return Magnitudes(self._survey.builder.steps, given)

    def traits(self, node: NodeProto) -> Trait:
        return operator_of(node, self.graph.opsets).traits

    def is_constant(self, name: str) -> bool:
        """Whether a step leaves this state input as it is."""
        output = self.pairs[name]
        return not output or stands_for_unchanged(self.facts[output]) or self.source(output) == name

    def has_input_dims(self, sizes: Iterable[Scalar]) -> bool:
        return all_dims(sizes) <= {*self.signature.dims}

    def tensor(self, name: str) -> Tensor:
        if type(x := self.facts[name]) is not Tensor:
            raise Unproven(f"the shape of {name!r} is only known at run time")
        return x

    def value(self, name: str) -> Any:
        """The elements of a small tensor as an array, if they follow from the inputs' sizes."""
        x = self.facts.get(name)
        return x.value if type(x) is Tensor and self.has_input_dims(scalars(x)) else None

    def parameter(self, node: NodeProto, index: int, attribute: str, default: Any = None) -> Any:
        """A list of sizes that is an input in some opsets, and an attribute in others."""
        if not (name := input_of(node, index)):
            return attributes_of(node).get(attribute, default)
        return None if (value := self.value(name)) is None else value.ravel().tolist()

    def is_pointwise(self, node: NodeProto, dims: Collection[str]) -> bool:
        """Whether, along these dims, each position of its results depends only on itself."""
        if not (steps := self._steps.get(origin_of(node))):
            return all(self.source(name) != name for name in node.output if name)
        given = {self.facts[name].name for name in reads(node)}
        for step in steps:
            supplied = (self._shown.get(name, frozenset()) for name in {*step.reads()} - given)
            mixed = {name for name, how in step.dependence.items() if how is not POINTWISE}
            if not mixed.union(*supplied).isdisjoint(dims):
                return False
        return True

    def operands(self, node: NodeProto) -> list[str]:
        """What a node reads, less the sizes that its rule accounts for, such as a new shape."""
        steps = self._steps.get(origin_of(node), [])
        data = {x.name for step in steps for x in step.claims.inputs if x}
        own = (n for n in node.input if n and (self.value(n) is None or self.facts[n].name in data))
        return [*own, *captures(node)]

    def source(self, name: str) -> str:
        """The earliest tensor that surely equals this one."""
        y = self.facts[name]
        for earlier in reads(self.makers[name]) if name in self.makers else ():
            x = self.facts[earlier]
            if type(x) is type(y) is Tensor and (x.name, x.shape) == (y.name, y.shape):
                return self.source(earlier)
        node = self.makers.get(name)
        return self.source(node.input[0]) if node and kind_of(node) == "Identity" else name

    def next_value(self, name: str) -> str | None:
        """The tensor of this step that `name` will be in the next, but for axes of size 1.

        The state may stack several, as it does for the layers of a recurrent network.
        """
        if (name := self.unviewed(name)) in self.state:
            return self.unviewed(self.state[name])
        if not (part := self.part(name)) or part[0] not in self.state:
            return None
        stack = self.makers.get(self.source(self.state[part[0]]))
        if stack is None or kind_of(stack) != "Concat":
            return None
        axis = self.tensor(stack.output[0]).axis(attributes_of(stack)["axis"])
        ends = list(accumulate((self.tensor(each).shape[axis] for each in stack.input), initial=0))
        places = zip(stack.input, ends, ends[1:], strict=False)
        return next((self.unviewed(n) for n, *own in places if (axis, *own) == part[1:]), None)

    def unviewed(self, name: str) -> str:
        """The tensor that this one is, before axes of size 1 were added or dropped."""
        node = self.makers.get(name := self.source(name))
        if node is None or kind_of(node) not in VIEWS:
            return name
        old, new = (
            [n for n in self.tensor(each).shape if n != 1] for each in (node.input[0], name)
        )
        return self.unviewed(node.input[0]) if old == new else name

    def part(self, name: str) -> TensorSlice | None:
        """Where a tensor lies in the one that a Slice, a Split or a Gather takes it from."""
        node = self.makers.get(name)
        if node is None or kind_of(node) not in ("Slice", "Split", "Gather"):
            return None
        x, y = self.tensor(node.input[0]), self.tensor(name)
        axes: Sequence[int] | None = [attributes_of(node).get("axis", 0)]
        if node.op_type == "Slice":
            axes, starts = self.parameter(node, 3, "axes", [0]), self.parameter(node, 1, "starts")
            starts = starts if self.parameter(node, 4, "steps", [1]) == [1] else None
        elif node.op_type == "Gather":
            starts = self.parameter(node, 1, "indices")
        else:
            earlier = node.output[: [*node.output].index(name)]
            starts = [
                sum(self.tensor(n).shape[x.axis(each)] for n in earlier) for each in axes or ()
            ]
        if not axes or not starts or len(starts) != 1:
            return None
        axis, start = x.axis(axes[0]), starts[0]
        start += x.shape[axis] if isinstance(start, int) and start < 0 else 0
        length = 1 if node.op_type == "Gather" else y.shape[axis]
        return self.source(node.input[0]), axis, start, start + length


def _contexts(
    requirements: Iterable[Requirement], dims: Collection[str]
) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each dim that must be at least the sum of two others, with that sum as a setting."""
    for each in requirements:
        both = summands(each.left) if each.relation == "<=" else []
        for name in all_dims([each.right]) if both and {*both} <= {*dims} else ():
            if each.right == dim(name) and name in dims and name not in both:
                yield name, (" + ".join(f"'{own}'" for own in both), "state")


def input_of(node: NodeProto, index: int) -> str:
    """The name of an optional input, or none."""
    return node.input[index] if index < len(node.input) else ""


def output_of(node: NodeProto, index: int) -> str:
    return node.output[index] if index < len(node.output) else ""
