"""The other nodes that relate positions and yet only look back: state, recurrences and windows."""

from onnx import NodeProto

from dynshape._compile.ir.inference import captures
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.flow import (
    Unproven,
    attributes_of,
    input_of,
    kind_of,
    output_of,
)
from dynshape._compile.proofs.prover import CARRIED, LAST, SLICE, PieceRelation, Prover, rule
from dynshape._plan.pieces import START
from dynshape._sizes import dim

# State, and the choice of positions.


@rule("Concat")
def appended(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    """The new positions follow a cache, or the last few of the earlier steps."""
    flow, (y,) = prover.flow, node.output
    if len(node.input) != 2 or prover.known[old := node.input[0]].relation is not CARRIED:
        raise Unproven
    axis = flow.tensor(y).axis(attributes_of(node)["axis"])
    prover.need_tokens(node.input[1], axis)
    if (size := flow.tensor(y).shape[axis]) in prover.contexts:
        prover.carry(old, y)
    elif not (kept := flow.next_value(old)) or flow.part(kept) != (y, axis, prover.tokens, size):
        raise Unproven("does not keep its last positions for the next step")
    return [SLICE]


@rule("Slice", "Gather")
def picked(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    """The host runs the node on the numbers of the positions, to see which ones it takes."""
    flow, host, (y,), x = prover.flow, prover.host, node.output, node.input[0]
    is_slice = node.op_type == "Slice"
    axes = (
        flow.parameter(node, 3, "axes", [0]) if is_slice else [attributes_of(node).get("axis", 0)]
    )
    if not axes or len(axes) != 1 or len(node.input) < 2 or prover.known[x].relation is not SLICE:
        raise Unproven
    prover.need(x)
    axis, old = flow.tensor(x).axis(axes[0]), flow.tensor(x).axes
    is_context = (size := old[axis].size) in prover.contexts
    if old[axis].factors or not (is_context or isinstance(size - prover.tokens, int)):
        raise Unproven
    given = [name and prover.computed(name) for name in node.input[1:]]
    if is_slice:
        given[2:3] = [host.constant([0], flow.tensor(node.input[1]).dtype)]
    taken = host.op(node.op_type, host.steps(0 if is_context else dim(START), size), *given)
    why = f"{origin_of(node)} would take other positions from a piece than from the whole prompt"
    if prover.has_slices(y):
        new = flow.tensor(y).axes
        added = new[axis : len(new) - len(old) + axis + 1]
        if any(axis + index in prover.token_axes(y) for index in range(len(added))):
            prover.check("sliced", taken, why, [n for a in added for n in a.factors or [a.size]])
            return [SLICE]
    if {*prover.token_axes(x)} - {axis}:
        raise Unproven
    prover.check("last", taken, why)
    return [LAST]


# Recurrences, and windows over earlier positions.


@rule("LSTM", "GRU", "RNN")
def recurrent(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    form = attributes_of(node)
    if form.get("direction", b"forward") != b"forward" or input_of(node, 4):
        raise Unproven("runs backwards, or is given the lengths of its rows")
    prover.need_tokens(node.input[0], form.get("layout", 0))
    prover.need_same(*node.input[1:4], input_of(node, 7))
    for index in range(2 if node.op_type == "LSTM" else 1):
        prover.carry(input_of(node, 5 + index), output_of(node, 1 + index))
    return [SLICE, LAST, LAST]


@rule("com.microsoft.LinearAttention", "com.microsoft.CausalConvWithState")
def contrib_recurrent(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    is_conv = node.op_type == "CausalConvWithState"
    for name in filter(None, node.input[:1] if is_conv else (*node.input[:3], *node.input[4:])):
        prover.need_tokens(name, 2 if is_conv else 1)
    prover.need_same(*(node.input[1:3] if is_conv else ()))
    prover.carry(input_of(node, 3), output_of(node, 1))
    return [SLICE, LAST]


@rule("Scan")
def scan(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    form = attributes_of(node)
    carried = len(node.input) - form["num_scan_inputs"]
    directions = (*form.get("scan_input_directions", ()), *form.get("scan_output_directions", ()))
    if any(directions) or prover.flow.graph.opsets[""] < 9:
        raise Unproven("runs backwards")
    axes = form.get("scan_input_axes") or [0] * form["num_scan_inputs"]
    for name, axis in zip(node.input[carried:], axes, strict=True):
        prover.need_tokens(name, axis)
    for pair in zip(node.input[:carried], node.output, strict=False):
        prover.carry(*pair)
    prover.need_same(*captures(node))
    return [LAST if index < carried else SLICE for index in range(len(node.output))]


@rule("Conv", "MaxPool", "AveragePool")
def window(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    """With no padding and no stride along the tokens, a piece holds all that its windows read."""
    form, x = attributes_of(node), node.input[0]
    prover.need(x)
    prover.need_same(*node.input[1:])
    layout, axes = prover.flow.tensor(x).axes, prover.token_axes(x)
    if len(axes) != 1 or axes[0] < 2 or layout[axes[0]].factors or prover.context_axes(x):
        raise Unproven
    spatial = len(layout) - 2
    pads, strides = form.get("pads", [0] * 2 * spatial), form.get("strides", [1] * spatial)
    is_padded = any(pads[axes[0] - 2 :: spatial]) or form.get("auto_pad", b"").startswith(b"SAME")
    if is_padded or strides[axes[0] - 2] != 1:
        raise Unproven("pads or skips positions, which each piece would do anew")
    return [SLICE]


@rule("CumSum")
def over_the_context(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    """A piece has the context from its start, so its running sum is the whole's so far."""
    summed = _summed(prover, node.output[0])
    if not summed or summed[1] not in prover.context_axes(summed[0]):
        raise Unproven
    prover.need(node.input[0])
    if prover.flow.tensor(node.input[0]).axes[summed[1]].factors:
        raise Unproven
    return [SLICE]


@rule("Add")
def running_sum(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    """The sum of the earlier steps, plus a sum or a running sum over this one."""
    flow = prover.flow
    own, earlier = sorted(node.input, key=lambda name: prover.known[name].relation is CARRIED)
    if prover.known[earlier].relation is not CARRIED or not (summed := _summed(prover, own)):
        raise Unproven
    prover.need_tokens(*summed)
    after = flow.makers.get(flow.next_value(earlier) or "")
    if after is not None and kind_of(after) == "Add":
        # The state is the sum so far: each step adds its own.
        rest = [name for name in after.input if flow.source(name) != flow.source(earlier)]
        is_total = len(rest) == 1 and kind_of(flow.makers.get(flow.source(rest[0]))) == "ReduceSum"
        is_carried = is_total and _summed(prover, rest[0]) == summed
    else:
        # The state is a cache of the terms, which each step sums anew.
        cache, axis = _summed(prover, earlier, "ReduceSum") or ("", 0)
        after = flow.makers.get(flow.next_value(cache) or "") if cache in flow.state else None
        terms = [flow.source(name) for name in after.input] if after is not None else []
        is_carried = (
            kind_of(after) == "Concat" and terms == [cache, summed[0]] and axis == summed[1]
        )
        is_carried = (
            is_carried and flow.tensor(cache).shape[axis] + prover.tokens in prover.contexts
        )
    if not is_carried:
        raise Unproven("does not carry its sum on to the next step")
    return [SLICE if prover.token_axes(own) else LAST]


def _summed(prover: Prover, name: str, only: str = "") -> tuple[str, int] | None:
    """The terms and the axis of a forward running sum, or of a sum that keeps its axis."""
    flow = prover.flow
    node = flow.makers.get(flow.source(name))
    if node is None or kind_of(node) not in ([only] if only else ["CumSum", "ReduceSum"]):
        return None
    form, axes = attributes_of(node), flow.parameter(node, 1, "axes")
    if not axes or len(axes) != 1 or form.get("reverse") or not form.get("keepdims", 1):
        return None
    return flow.source(node.input[0]), flow.tensor(node.input[0]).axis(axes[0])
