"""The shapes of a model's state: how it starts, where it grows, and where its rows are."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from dynshape._compile.ir.facts import DType
from dynshape._compile.passes import Analysis, Graph, Shapes, Signature, Tensor
from dynshape._compile.passes.signature import Input
from dynshape._compile.passes.state import is_placeholder
from dynshape._compile.passes.ties import summands
from dynshape._config.state import CACHE_SWITCH
from dynshape._errors import ConfigError
from dynshape._plan.plan import Plan
from dynshape._plan.policy import Policy
from dynshape._sizes import Point, Size, Variable, all_dims, atom_of, dim, is_padded, terms


@dataclass(frozen=True)
class StateTensor:
    """`is_recurrent` says that a step may change what it holds, and not only add to it."""

    name: str
    dtype: DType
    shape: tuple[int | str, ...]
    output: str | None
    growth: int | None  # The axis that starts empty.
    is_recurrent: bool


class StateShapes:
    """Of a model's branches, the one in which most state grows tells what a step does."""

    def __init__(
        self, graph: Graph, pairs: Mapping[str, str | None], plans: Sequence[Plan]
    ) -> None:
        self.signature = signature = Signature.of(graph.proto)
        self.fed = {name: x for name, x in signature.inputs.items() if name not in pairs}

        def tensors(plan: Plan) -> dict[str, StateTensor]:
            inputs = signature.inputs
            return {n: _described(graph, plan.analysis, inputs[n], y) for n, y in pairs.items()}

        def used(plan: Plan) -> tuple[int, int]:
            read = [x for n, x in tensors(plan).items() if n in plan.analysis.signature.inputs]
            return sum(x.growth is not None for x in read), len(read)

        self.plan = max(plans, key=used)
        self.tensors = tensors(self.plan)
        self.outputs = {x.output: x.name for x in self.tensors.values() if x.output}
        self.growing = {n: x.growth for n, x in self.tensors.items() if x.growth is not None}

    def size(self, each: int | str) -> Size:
        """An entry of a declared shape, in terms of the dims that follow no other."""
        return _size(self.plan.analysis, each)

    def sizes(self, shapes: Shapes) -> dict[str, int]:
        """The size of each dim, by the first input that has it."""
        axes = reversed([*self.signature.axes()])
        return {name: (shapes[each.name] or ())[axis] for each, axis, name in axes}

    @cached_property
    def cache_dims(self) -> frozenset[str]:
        """The dims along which the state grows."""
        return all_dims(self.size(self.tensors[n].shape[axis]) for n, axis in self.growing.items())

    @cached_property
    def token_dims(self) -> dict[str, tuple[str, int]]:
        """The dims that no state has, each with an input and the axis that has it."""
        held = all_dims(self.size(n) for x in self.tensors.values() for n in x.shape)
        return {
            name: (each.name, axis)
            for each, axis, name in self.signature.axes()
            if name in self.plan.analysis.free and name not in held
        }

    def first_shape(self, x: StateTensor, given: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
        """The shape that a state tensor starts with, beside inputs of the `given` shapes."""
        known: dict[str, int] = {}
        for each, axis, name in self.signature.axes():
            if len(shape := given.get(each.name, ())) > axis:
                known.setdefault(name, shape[axis])
                if isinstance(same := atom_of(self.size(name)), Variable):
                    known.setdefault(same.name, shape[axis])
        batch = next((given[name][0] for name in self.fed if given.get(name)), 1)

        def start(each: int | str) -> int:
            if all_dims([size := self.size(each)]) <= known.keys():
                return Point(known)(size)
            # Nothing ties it to an input. It counts rows, or else the first step makes the tensor.
            return known.get(str(each), batch if x.is_recurrent or each == x.shape[0] else 0)

        return tuple(0 if axis == x.growth else start(n) for axis, n in enumerate(x.shape))

    def is_left_be(self, name: str, before: Sequence[int], after: Sequence[int]) -> bool:
        """Whether a step gave no rows for a constant that has some, as a merged decoder does."""
        x = self.tensors[name]
        is_constant = CACHE_SWITCH in self.fed or (x.growth is None and not x.is_recurrent)
        return is_constant and tuple(after[:1]) == (0,) != tuple(before[:1])

    def row_axes(self) -> dict[str, tuple[int, int]] | None:
        """For each tensor, the axis of the batch, and how many entries along it make one row."""
        shapes = [x.shape or () for x in self.signature.inputs.values()]
        uses = Counter(name for shape in shapes for name in all_dims(map(self.size, shape)))

        def dynamic(x: StateTensor) -> tuple[int, int] | None:
            """Of several dims, the batch is the one that most inputs have."""
            sizes = {axis: self.size(n) for axis, n in enumerate(x.shape) if axis != x.growth}
            shared = {axis: uses[name] for axis, n in sizes.items() for name in all_dims([n])}
            axis = max(shared, key=shared.__getitem__, default=None)
            return None if axis is None else (axis, terms(sizes[axis])[0][1])

        found = {name: place for name, x in self.tensors.items() if (place := dynamic(x))}
        if len(found) == len(self.tensors):
            return found
        fixed = (n for x in self.fed.values() for n in (x.shape or ())[:2] if isinstance(n, int))
        batch = next(fixed, 1)
        counts = {x.shape.count(batch) for x in self.tensors.values()}
        if 0 in counts or (batch > 1 and counts != {1}):
            return None
        return {name: (x.shape.index(batch), 1) for name, x in self.tensors.items()}


def with_state_pinned(graph: Graph, policy: Policy) -> Policy:
    """The policy, with the state that its names match in this model. It must fit together."""
    inputs = Signature.of(graph.proto).inputs
    pairs = policy.state.among(inputs, graph.outputs)
    returned = {value.name: Input.of(value) for value in graph.proto.output}
    for name, output in pairs.items():
        x, y = inputs[name], returned[output] if output else inputs[name]
        if x.shape is None:
            raise ConfigError(f"state: the input {name} is not a tensor with a declared shape.")
        if (y.dtype is not None and y.dtype != x.dtype) or len(y.shape or x.shape) != len(x.shape):
            raise ConfigError(
                f"state: {output} cannot be fed back as {name}. It is {y.dtype} of shape "
                f"{y.shape}, and that input is {x.dtype} of shape {x.shape}."
            )
        if output and [*pairs.values()].count(output) > 1:
            raise ConfigError(
                f"state: {output} is the output of several inputs. Give each its own."
            )
    return replace(policy, state=replace(policy.state, pinned=pairs))


def _size(analysis: Analysis, each: int | str) -> Size:
    """A context that is never padded follows no padded dims, but is their sum all the same."""
    if isinstance(each, int):
        return each
    size = analysis.sizes.get(each, dim(each))
    if not is_padded(size):
        equal = ((r.left, r.right) for r in analysis.requirements if r.relation == "==")
        sums = (b for both in equal for a, b in (both, both[::-1]) if a == size and summands(b))
        return next(sums, size)
    return size


def _described(graph: Graph, analysis: Analysis, x: Input, output: str | None) -> StateTensor:
    assert x.dtype is not None and x.shape is not None
    y = analysis.outputs.get(output or "")
    if output is None or is_placeholder(y) or (y and y.name == x.name):
        return StateTensor(x.name, x.dtype, x.shape, output, None, is_recurrent=False)
    old = [_size(analysis, each) for each in x.shape]
    if (
        isinstance(y, Tensor)
        and y.rank == len(old)
        and all_dims(y.shape) <= {*analysis.signature.dims}
    ):
        for axis, (before, after) in enumerate(zip(old, y.shape, strict=True)):
            if before != after and (own := all_dims([before])) & all_dims([after]):
                is_cut = not own.isdisjoint(all_dims([after - before]))  # As by a sliding window.
                return StateTensor(x.name, x.dtype, x.shape, output, axis, is_cut)
        return StateTensor(x.name, x.dtype, x.shape, output, None, is_recurrent=True)
    # No rule knows its shape. An exporter gives the axis that grows another name in the output.
    names = [each.dim_param for each in graph.declared[output].tensor_type.shape.dim]
    pairs = enumerate(zip(x.shape, x.declared, names, strict=False))
    renamed = [
        axis for axis, (own, before, after) in pairs if own == before and after not in ("", own)
    ]
    growth = renamed[-1] if renamed else None
    return StateTensor(x.name, x.dtype, x.shape, output, growth, is_recurrent=growth is None)
