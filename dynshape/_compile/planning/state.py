"""Describing a model's state for the plan: how it starts, where it grows, and its spare room."""

from collections.abc import Collection, Mapping, Sequence, Set
from dataclasses import replace

from dynshape._compile.ir.registry import Trait, operator
from dynshape._compile.passes import Analysis, Graph, Tensor
from dynshape._compile.passes.signature import input_of, signature_of
from dynshape._compile.passes.state import stands_for_unchanged
from dynshape._compile.proofs.caches import caches_in, sources_of
from dynshape._config.policy import Policy
from dynshape._errors import ConfigError
from dynshape._plan.case import SpareRoom
from dynshape._plan.signature import Input
from dynshape._plan.state import Axes, State, StateTensor
from dynshape._sizes import Size, all_dims, dim, is_padded, summands

_LENGTHS = 5  # The input from which an operator that allows for spare room takes its rows' lengths.


def state_of(
    graph: Graph,
    pairs: Mapping[str, str | None],
    branches: Sequence[Analysis],
    axes: tuple[Axes, Axes],
) -> State:
    """Describe the state by the branch in which the most state tensors grow."""
    signature = signature_of(graph.proto)

    def tensors(analysis: Analysis) -> dict[str, StateTensor]:
        fed = (x.shape or () for name, x in signature.inputs.items() if name not in pairs)
        shown = {_size(analysis, each) for shape in fed for each in shape}
        inputs = signature.inputs
        return {n: _described(graph, analysis, inputs[n], y, shown) for n, y in pairs.items()}

    def used(analysis: Analysis) -> tuple[int, int]:
        read = [x for n, x in tensors(analysis).items() if n in analysis.signature.inputs]
        return sum(x.growth is not None for x in read), len(read)

    step = max(branches, key=used)
    formulas = {name: _size(step, name) for name in signature.dims}
    return State(signature, branches.index(step), tensors(step), formulas, tuple(step.free), *axes)


def with_state_pinned(graph: Graph, policy: Policy) -> Policy:
    """The policy, with its state patterns resolved to this model's names. Raises on a mismatch."""
    inputs = signature_of(graph.proto).inputs
    pairs = named = policy.state.among(inputs, graph.outputs)
    if policy.state.is_auto and policy.state.pinned is None:
        pairs = caches_in(graph.proto, named)
    returned = {value.name: input_of(value) for value in graph.proto.output}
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
    # State in place rules out packing, and needs rows of equal length. So it is used only for state
    # that was found by its names, and state that was found from the graph is copied.
    is_copied = policy.state.is_copied or pairs != named
    return replace(policy, state=replace(policy.state, pinned=pairs, is_copied=is_copied))


def _size(analysis: Analysis, each: int | str) -> Size:
    """The formula for a size. A context that is not padded is still given as past + new."""
    if isinstance(each, int):
        return each
    size = analysis.sizes.get(each, dim(each))
    if not is_padded(size):
        equal = ((r.left, r.right) for r in analysis.requirements if r.relation == "==")
        sums = (b for both in equal for a, b in (both, both[::-1]) if a == size and summands(b))
        return next(sums, size)
    return size


def _described(
    graph: Graph, analysis: Analysis, x: Input, output: str | None, shown: Collection[Size]
) -> StateTensor:
    """`shown` are the sizes of the inputs that are not state."""
    assert x.dtype is not None and x.shape is not None
    y = analysis.outputs.get(output or "")
    if output is None or stands_for_unchanged(y) or (y and y.name == x.name):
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
                return StateTensor(x.name, x.dtype, x.shape, output, axis, is_cut, after - before)
        # The model takes any length along such an axis, as for a memory of only the last step.
        free = (i for i, n in enumerate(old) if all_dims([n]) and n not in (y.shape[i], *shown))
        growth = next(free, None) if x.name in analysis.signature.inputs else None
        return StateTensor(x.name, x.dtype, x.shape, output, growth, is_recurrent=True)
    # No rule knows its shape. An exporter gives the axis that grows another name in the output.
    names = [each.dim_param for each in graph.declared[output].tensor_type.shape.dim]
    pairs = enumerate(zip(x.shape, x.declared, names, strict=False))
    renamed = [
        axis for axis, (own, before, after) in pairs if own == before and after not in ("", own)
    ]
    growth = renamed[-1] if renamed else None
    return StateTensor(x.name, x.dtype, x.shape, output, growth, is_recurrent=growth is None)


def spare_room(graph: Graph, analysis: Analysis) -> SpareRoom | None:
    """Caches that may be fed with spare room, if no node can tell that from an exact fit."""
    dims = analysis.signature.dims
    for context in dims:
        both = [name for name in summands(analysis.sizes[context]) if name in dims]
        for cache, tokens in (both, both[::-1]) if len(both) == 2 else ():
            inputs = {x.name: axis for x, axis, name in analysis.signature.axes() if name == cache}
            outputs = {
                name: axis
                for name, y in analysis.outputs.items()
                if isinstance(y, Tensor)
                for axis, size in enumerate(y.shape)
                if size == analysis.sizes[context] and axis in inputs.values()
            }
            followers = {name for name in dims if cache in all_dims([analysis.sizes[name]])}
            is_alone = followers == {context, cache} and analysis.sizes[cache] == dim(cache)
            masks = {x.name for x, _, name in analysis.signature.axes() if name == context}
            others = analysis.signature.inputs.keys() - masks
            if is_alone and (extended := _extended(graph, inputs, outputs, others)):
                return SpareRoom(context, cache, tokens, inputs, extended)
    return None


def _extended(
    graph: Graph, caches: Mapping[str, int], growing: Mapping[str, int], others: Set[str]
) -> dict[str, int] | None:
    """The outputs that continue the caches, if their readers all allow for spare room.

    The rows' lengths must come from a mask. From `others` they might reach into that room.
    """
    found: dict[str, int] = {}
    lengths = set[str]()
    for node, names in zip(graph.nodes, graph.reads, strict=True):
        if count := sum(name in caches for name in names):
            traits = operator(node.domain, node.op_type, graph.opsets.get(node.domain, 1)).traits
            own = {name: growing[name] for name in node.output if name in growing}
            if Trait.SPARE_ROOM not in traits or len(own) != count:
                return None
            found |= own
            lengths.add(node.input[_LENGTHS])
    is_seen = caches.keys() & graph.outputs or any(found.keys() & names for names in graph.reads)
    return None if is_seen or others & sources_of(graph.nodes, lengths) else found
