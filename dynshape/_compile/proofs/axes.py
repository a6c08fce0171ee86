"""Which axes of a model's state are surely its rows, and which its positions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import ne

from onnx import NodeProto

from dynshape._compile.ir.facts import Tensor, scalars
from dynshape._compile.ir.inference import reads
from dynshape._compile.ir.registry import Trait
from dynshape._compile.passes.state import stands_for_unchanged
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.flow import (
    FAILURES,
    QUANTIZERS,
    Flow,
    Unproven,
    attributes_of,
    input_of,
    kind_of,
    reason_of,
)
from dynshape._model.traverse import all_nodes
from dynshape._plan.state import Axes
from dynshape._signals import unless_signalled
from dynshape._sizes import Size, Variable, all_dims, atom_of, dim, terms

_Found = dict[str, tuple[int, int]]

_SQUEEZING = ("If", "Squeeze", "Unsqueeze", "Identity", "Constant")
# The operators that append to a cache along the axis before its last: its input for each output.
CACHING: Mapping[str, Mapping[int, int]] = {
    "Attention": {1: 4, 2: 5},
    "com.microsoft.Attention": {1: 4},
    "com.microsoft.QAttention": {1: 8},
    "com.microsoft.GroupQueryAttention": {1: 3, 2: 4},
    "com.microsoft.MultiHeadAttention": {1: 6, 2: 7},
}


def extended_by(node: NodeProto, output: str) -> tuple[str, int] | None:
    """The input that an output of a node continues, and the axis of the new positions."""
    if kind_of(node) == "Concat" and len(node.input) > 1:
        return node.input[0], attributes_of(node)["axis"]
    index = CACHING.get(kind_of(node), {}).get([*node.output].index(output))
    form = attributes_of(node) if index else {}
    if not index or form.get("sliding_window_cache") or form.get("past_present_share_buffer"):
        return None
    return (name, -2) if (name := input_of(node, index)) else None


def proven_axes(flows: Sequence[Flow], is_complete: bool) -> tuple[Axes, Axes]:
    """The axes of the rows, and those of the positions, in all these branches of a model."""

    def agreed(find: Callable[[Flow], _Found]) -> Axes:
        found: _Found = {}
        try:
            if not is_complete:
                raise Unproven("not all branches of the model are known")
            for name, own in (pair for flow in flows for pair in find(flow).items()):
                if found.setdefault(name, own) != own:
                    raise Unproven(
                        f"the branches of the model lay out the state {name} differently"
                    )
        except unless_signalled(*FAILURES) as error:
            return Axes(fault=reason_of(error))
        return Axes(found)

    return agreed(_rows), agreed(lambda flow: _positions(flow, flows))


def _positions(flow: Flow, flows: Sequence[Flow]) -> _Found:
    """For each state that a branch changes, the axis at whose end a step adds its positions."""
    found, growth, unsure = {}, set[Size](), _after_picks(flow)
    for name, output in flow.pairs.items():
        reader = flow if name in flow.signature.inputs else _reader_of(name, flows)
        fault = Unproven(f"the state {name} does not keep each position")
        if output in unsure and (not reader or reader is flow):
            raise fault
        if not output or (reader and name not in reader.state):
            continue
        if not reader or type(new := reader.facts[output]) is not Tensor:
            raise fault
        old = reader.tensor(name).shape
        changed = [i for i, pair in enumerate(zip(old, new.shape, strict=False)) if ne(*pair)]
        if len(changed) != 1 or not _is_extended(reader, output, old[changed[0]]):
            raise fault
        axis = changed[0]
        # A branch that starts the cache anew must put all of its tokens there.
        added = flow.tensor(output).shape[axis] - (old[axis] if reader is flow else 0)
        if reader is not flow and not isinstance(atom_of(added), Variable):
            raise fault
        found[name] = axis, 1
        growth.add(added)
        if len(growth) > 1:
            raise Unproven(f"the state {name} grows at another pace than the rest")
    return found


def _after_picks(flow: Flow) -> set[str]:
    """The tensors whose earlier positions come through a branch that other sizes would not take."""
    found = set[str]()
    for node in flow.graph.nodes:
        for name in filter(None, node.output):
            before, axis = extended_by(node, name) or ("", 0)
            grows = before and type(x := flow.facts[before]) is Tensor and all_dims([x.shape[axis]])
            if flow.has_picked(node) or not found.isdisjoint([before] if grows else reads(node)):
                found.add(name)
    return found


def _reader_of(name: str, flows: Sequence[Flow]) -> Flow | None:
    return next((flow for flow in flows if name in flow.signature.inputs), None)


def _is_extended(flow: Flow, name: str, length: Size) -> bool:
    """Whether a tensor is the state that it will become plus more, or a stack of such."""
    name = _unrounded(flow, name)
    if (node := flow.makers.get(name)) is None or not (found := extended_by(node, name)):
        return False
    before, axis = found
    after = flow.next_value(_unrounded(flow, before))
    if flow.tensor(before).shape[axis] == length and after and _unrounded(flow, after) == name:
        return True
    is_stack = kind_of(node) == "Concat" and isinstance(flow.tensor(name).shape[axis], int)
    return is_stack and all(_is_extended(flow, n, length) for n in node.input)


def _unrounded(flow: Flow, name: str) -> str:
    """The tensor before any views and quantisers, which leave each position in its place."""
    node = flow.makers.get(name := flow.unviewed(name))
    return _unrounded(flow, node.input[0]) if node and kind_of(node) in QUANTIZERS else name


def _rows(flow: Flow) -> _Found:
    """For each state that has rows, their axis, and how many entries along it make one row."""
    held = [
        (name, flow.tensor(each))
        for name, output in flow.pairs.items()
        for each in (name, output or "")
        if each in flow.facts and not stands_for_unchanged(flow.facts[each])
    ]
    given = (flow.facts[name] for name in flow.signature.inputs if name not in flow.pairs)
    fed = [x.shape for x in given if type(x) is Tensor]
    shapes = [(flow.tensor(x).shape, flow.tensor(y).shape) for x, y in flow.state.items()]
    growing = all_dims(
        n for pair in shapes for both in zip(*pair, strict=False) if ne(*both) for n in both
    )
    # A state of a fixed shape, such as a counter, may be shared by all rows. Any other has them.
    dynamic = [*filter(None, (all_dims(x.shape) for _, x in held))]
    shared = frozenset.intersection(*dynamic) - growing if dynamic else frozenset()
    # Of the dims that the state shares with a request, the batch is the one nearest the front.
    places = sorted((i, name) for own in fed for i, n in enumerate(own) for name in all_dims([n]))
    if not (batch := next((name for axis, name in places if name in shared and axis < 2), None)):
        fixed = next((n for own in fed for n in own[:2] if isinstance(n, int)), 1)
        # An axis of 1, such as a single head, is no batch if a request's first dim may be.
        leading = {name for axis, name in places if axis == 0} - growing
        has_one_row = fixed == 1 and all(leading.isdisjoint(own) for own in dynamic)
        if has_one_row and all(1 in x.shape for _, x in held):  # Selecting it does nothing.
            return {name: (x.shape.index(1), 1) for name, x in held}
        raise Unproven(
            "the model does not show which axis of its state is the batch. Export it with a "
            "dynamic batch"
        )
    # Where a row has several entries, only the nodes that read them show how they lie.
    is_wide = any(batch in all_dims([n]) and n != dim(batch) for _, x in held for n in x.shape)
    _require_rows_apart(flow, batch, flow.graph.outputs if is_wide else flow.pairs.values())
    axes: dict[str, tuple[int, int] | None] = {}
    for name, x in held:
        having = [axis for axis, size in enumerate(x.shape) if batch in all_dims([size])]
        own = (having[0], terms(x.shape[having[0]])[0][1]) if having else None
        is_plain = not own or (len(having) == 1 and x.shape[own[0]] == own[1] * dim(batch))
        if not is_plain or any(x.axes[axis].factors for axis in having):
            raise Unproven(f"the rows of the batch do not lie side by side in the state {name}")
        if axes.setdefault(name, own) != own:
            raise Unproven(f"a step moves the rows of the state {name} to another axis")
    return {name: own for name, own in axes.items() if own}


def _only_squeezes(node: NodeProto) -> bool:
    """As the If does that exporters write for a Squeeze of an axis that may not be 1."""
    return all(kind_of(each) in _SQUEEZING for each in all_nodes([node]))


def _require_rows_apart(flow: Flow, batch: str, results: Iterable[str | None]) -> None:
    """Each row of these results must come from that row of the state and of the request."""
    # Each tensor whose rows may be mixed, with the node that mixes them.
    mixed: dict[str, NodeProto] = {}
    for node in flow.graph.nodes:
        outputs, traits = [name for name in node.output if name], flow.traits(node)
        causes = [mixed[name] for name in reads(node) if name in mixed]
        if Trait.TAKES_MASK in traits:
            # Exporters index a mask with a Range over its rows, and that moves no values.
            causes = [cause for cause in causes if kind_of(cause) != "Range"]
        dims = all_dims(size for n in (*reads(node), *outputs) for size in scalars(flow.facts[n]))
        # A scale that all rows share treats them alike, so they can still be reordered.
        is_apart = Trait.ROUNDS_TOGETHER in traits or kind_of(node) in CACHING
        is_unseen = flow.has_picked(node) and not _only_squeezes(node)
        if batch in dims and (is_unseen or not (is_apart or flow.is_pointwise(node, [batch]))):
            causes.append(node)
        if causes:
            cause = min(causes, key=lambda each: kind_of(each) == "Range")
            mixed |= {name: cause for name in outputs if flow.value(name) is None}
    for name in filter(mixed.__contains__, filter(None, results)):
        raise Unproven(f"{origin_of(mixed[name])} may mix or move the rows of the batch")
