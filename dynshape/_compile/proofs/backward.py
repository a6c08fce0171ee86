"""The nodes that relate positions, and yet only look back: attention, recurrences and windows."""

import math
from collections.abc import Callable

from onnx import NodeProto

from dynshape._compile.ir.facts import BOOL, FLOAT32, Tensor
from dynshape._compile.ir.inference import captures
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.flow import (
    VIEWS,
    Unproven,
    attributes_of,
    input_of,
    kind_of,
    output_of,
)
from dynshape._compile.proofs.prover import CARRIED, LAST, SLICE, Prover, Relation, Rule
from dynshape._compile.rules.standard.contraction import labels_of
from dynshape._plan.pieces import START, Test
from dynshape._sizes import Size, dim

RULES: dict[str, Rule] = {}

# After these, a score differs from the same chain applied to 0 by about the score's own size.
_MASKING = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Where", "Cast")
_LOWEST_FILTER = -1e28  # A mask of keys must be weaker than the one that hides later keys.


def _rule(*kinds: str) -> Callable[[Rule], Rule]:
    def enrol(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(kinds, function))
        return function

    return enrol


# State, and the choice of positions.


@_rule("Concat")
def appended(prover: Prover, node: NodeProto) -> list[Relation]:
    """The new positions follow a cache, or the last few of the earlier steps."""
    flow, (y,) = prover.flow, node.output
    if len(node.input) != 2 or prover.known[old := node.input[0]].relation is not CARRIED:
        raise Unproven
    axis = flow.tensor(y).axis(attributes_of(node)["axis"])
    _need_tokens(prover, node.input[1], axis)
    if (size := flow.tensor(y).shape[axis]) in prover.contexts:
        prover.carry(old, y)
    elif not (kept := flow.next_value(old)) or flow.part(kept) != (y, axis, prover.tokens, size):
        raise Unproven("does not keep its last positions for the next step")
    return [SLICE]


@_rule("Slice", "Gather")
def picked(prover: Prover, node: NodeProto) -> list[Relation]:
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


def _need_tokens(prover: Prover, name: str, axis: int) -> None:
    """Require a slice that has the tokens along this axis, and along no other."""
    x = prover.flow.tensor(name)
    prover.need(name)
    if prover.token_axes(name) != [x.axis(axis)] or x.shape[axis] != prover.tokens:
        raise Unproven
    if prover.context_axes(name):
        raise Unproven


# Attention that is spelt out.


@_rule("Softmax")
def softmax(prover: Prover, node: NodeProto) -> list[Relation]:
    (scores,), opset = node.input, prover.flow.graph.opsets[""]
    prover.need(scores)
    x = prover.flow.tensor(scores)
    axis = x.axis(attributes_of(node).get("axis", -1 if opset >= 13 else 1))
    if prover.context_axes(scores) != [axis] or (opset < 13 and axis != x.rank - 1):
        raise Unproven
    _need_masked(prover, node, "hidden", _mask_in(prover, scores), scores)
    return [SLICE]


@_rule("MatMul", "Einsum")
def weighed(prover: Prover, node: NodeProto) -> list[Relation]:
    """A sum over the context, in which one factor is 0 for the keys of later pieces."""
    prover.need(*node.input)
    operands = [prover.flow.tensor(name) for name in node.input]
    if node.op_type == "MatMul":
        summed = [[operands[0].rank - 1], [max(operands[1].rank - 2, 0)]]
    else:
        equation = attributes_of(node)["equation"].decode()
        labels, kept = labels_of(equation, [x.rank for x in operands])
        summed = [[i for i, label in enumerate(own) if label not in kept] for own in labels]
        if any(len({*own}) < len(own) for own in labels) or max(map(len, summed)) > 1:
            raise Unproven
        if len({own[axis] for own, axes in zip(labels, summed, strict=True) for axis in axes}) > 1:
            raise Unproven
    if any(prover.context_axes(n) != axes for n, axes in zip(node.input, summed, strict=True)):
        raise Unproven
    if not any(_is_cleared(prover, node, name) for name in node.input):
        raise Unproven("sums over keys that no mask is known to hide")
    return [SLICE]


def _mask_in(prover: Prover, name: str) -> str | None:
    """A tensor of the host graph that is what these scores would be if all products were 0."""
    flow, host = prover.flow, prover.host
    if (name := flow.source(name)) in prover.computable:
        return host.shared(name)
    node = flow.makers.get(name)
    if node is None or kind_of(node) not in (*_MASKING, *VIEWS, "Transpose"):
        return None
    x = flow.tensor(node.input[0])
    if node.op_type in VIEWS or node.op_type == "Transpose":
        if (mask := _mask_in(prover, node.input[0])) is None:
            return None
        full = host.op("Expand", mask, host.constant(x.shape))
        if node.op_type == "Transpose":
            return host.op("Transpose", full, like=node)
        return host.op("Reshape", full, host.constant(flow.tensor(name).shape))
    masks = {each: _mask_in(prover, each) for each in node.input if each}
    unknown = [each for each in masks if each not in prover.computable]
    if not all(flow.tensor(each).is_float for each in (*unknown, name)):
        return None
    if node.op_type in ("Mul", "Div") and (len(unknown) > 1 or not masks[unknown[0]]):
        return None
    if not any(masks.values()) or (node.op_type == "Div" and node.input[1] in unknown):
        return None
    inputs = (n and (masks[n] or host.constant(0, flow.tensor(n).dtype)) for n in node.input)
    return host.op(node.op_type, *inputs, like=node)


def _is_cleared(prover: Prover, reader: NodeProto, name: str) -> bool:
    """Whether a tensor is 0 where a query meets the key of a later piece, if a check passes."""
    flow = prover.flow
    if flow.tensor(name).uniform == 0:
        return True
    if len(prover.token_axes(name)) != 1 or len(prover.context_axes(name)) != 1:
        return False
    if name in prover.computable:
        _need_masked(prover, reader, "cleared", prover.host.shared(name), name)
        return True
    node = flow.makers[flow.source(name)]
    kind, inputs = kind_of(node), [*node.input]
    if kind == "Softmax":  # Along the context, its own rule has made sure of this.
        return not flow.is_pointwise(node, prover.pasts)
    if kind in (*VIEWS, "Transpose", "Cast", "Div", "Mul"):
        factors = (
            sorted(inputs, key=prover.computable.__contains__) if kind == "Mul" else inputs[:1]
        )
        return any(_is_cleared(prover, reader, each) for each in factors)
    if kind != "Where":
        return False
    chosen, other = (_is_cleared(prover, reader, each) for each in inputs[1:])
    if chosen == other or inputs[0] not in prover.computable:
        return chosen and other
    condition = prover.host.shared(inputs[0])
    condition = prover.host.op("Not", condition) if chosen else condition
    _need_masked(prover, reader, "cleared", condition, name)
    return True


def _need_masked(prover: Prover, node: NodeProto, test: Test, mask: str | None, like: str) -> None:
    """Check a mask that broadcasts to the tensor `like`, which has queries and keys."""
    x, axes = prover.flow.tensor(like), (*prover.token_axes(like), *prover.context_axes(like))
    sizes = [x.shape[axis] for axis in axes]
    if len(axes) != 2 or sizes[0] != prover.tokens or sizes[1] not in prover.contexts:
        raise Unproven
    _check_mask(prover, node, test, mask, sizes[1], (axes[0] - x.rank, axes[1] - x.rank))


def _check_mask(
    prover: Prover, node: NodeProto, test: Test, mask: str | None, keys: Size, axes: tuple[int, int]
) -> None:
    if mask is None:
        raise Unproven("has no mask that hides later tokens")
    why = (
        f"the mask of {origin_of(node)} does not surely hide later tokens from each position. It "
        "may look ahead, be too weak, or hide all keys from a position, as padding on the left does"
    )
    prover.check(test, mask, why, (prover.tokens, keys), axes)


# Attention in one operator.


@_rule("com.microsoft.GroupQueryAttention")
def grouped_attention(prover: Prover, node: NodeProto) -> list[Relation]:
    flow, host, form = prover.flow, prover.host, attributes_of(node)
    q, k, v, past_k, past_v, lasts, total, cos, sin, positions, bias, sinks, *rest = (
        input_of(node, index) for index in range(17)
    )
    k_scale, v_scale, q_norm, k_norm, counts = rest
    if not form.get("causal", 1) or form.get("sliding_window_cache") or counts:
        raise Unproven("looks ahead, or drops keys from its cache")
    if k_scale or v_scale:
        raise Unproven("rounds the keys of earlier steps, but not those of its own")
    keys = _need_caches(prover, node, [q, k, v], [past_k, past_v])
    if (given := flow.value(total)) is None or given.item() != keys:
        raise Unproven("is given a total length other than that of its cache")
    prover.need_same(cos, sin, sinks, q_norm, k_norm)
    if bias:
        _need_bias(prover, bias, keys)
    # The operator places each row's tokens by `lasts`, in one way for a first prompt and in another
    # later. It also ignores all but the first of a first prompt's positions.
    ends = host.constant(keys - 1, flow.tensor(lasts).dtype)
    why = f"{origin_of(node)} gets rows that are shorter than the cache, as from a mask with zeros"
    prover.check("zero", host.op("Sub", prover.computed(lasts), ends), why)
    if positions:
        steps = host.steps(keys - prover.tokens, prover.tokens)
        why = f"{origin_of(node)} gets positions that do not count on from its cache"
        prover.check("zero", host.op("Sub", prover.computed(positions), steps), why)
    return [SLICE] * 3


@_rule("Attention")
def attention(prover: Prover, node: NodeProto) -> list[Relation]:
    q, k, v, mask, past_k, past_v, lengths = (input_of(node, index) for index in range(7))
    form = attributes_of(node)
    is_causal = bool(form.get("is_causal")) or form.get("right_window_size") == 0
    has_window = max(form.get(f"{side}_window_size", -1) for side in ("left", "right")) >= 0
    # With no cache of its own, it counts its queries from the first key.
    if lengths or ((is_causal or has_window) and not past_k) or (has_window and mask):
        raise Unproven
    if form.get("softcap") and prover.flow.graph.target.release < (1, 32):
        raise Unproven("caps its mask along with its scores in this version of onnxruntime")
    keys = _need_caches(prover, node, [q, k, v], [past_k, past_v])
    _need_order(prover, node, is_causal, mask, keys)
    return [SLICE] * 3


@_rule("com.microsoft.MultiHeadAttention", "com.microsoft.Attention")
def contrib_attention(prover: Prover, node: NodeProto) -> list[Relation]:
    form, given = attributes_of(node), [input_of(node, index) for index in range(8)]
    if node.op_type == "Attention":
        x, weights, offsets, mask, past, bias = given[:6]
        qkv, pasts, rest = [x], [past], node.input[6:]
    else:
        offsets, mask, bias = given[3:6]
        qkv, pasts, weights, rest = given[:3], given[6:], "", node.input[8:]
    is_causal = bool(form.get("unidirectional"))
    if any(rest) or form.get("do_rotary") or (is_causal and not pasts[0]):
        raise Unproven
    keys = _need_caches(prover, node, qkv, pasts)
    prover.need_same(weights, offsets)
    if mask:
        if prover.flow.tensor(mask).rank < 2 or form.get("mask_filter_value", 0) < _LOWEST_FILTER:
            raise Unproven("has a mask that may hide all keys from a position")
        _need_bias(prover, mask, keys)
    _need_order(prover, node, is_causal, bias, keys)
    return [SLICE] * (1 + len(pasts))


def _need_caches(prover: Prover, node: NodeProto, qkv: list[str], pasts: list[str]) -> Size:
    """Require keys and values for the whole context, and return its length."""
    flow = prover.flow
    for name in filter(None, qkv if pasts[0] else qkv[:1]):
        _need_tokens(prover, name, -2)
    for index, past in enumerate(pasts if pasts[0] else (), 1):
        prover.carry(past, output_of(node, index))
    caches = node.output[1 : 1 + len(pasts)] if pasts[0] else qkv[1:]
    prover.need(*([] if pasts[0] else caches))
    lengths = {flow.tensor(name).shape[-2] for name in caches}
    if (
        len(lengths) != 1
        or not lengths <= {*prover.contexts}
        or any(map(prover.token_axes, caches))
    ):
        raise Unproven
    return lengths.pop()


def _need_bias(prover: Prover, name: str, keys: Size) -> Tensor:
    prover.need(name)
    x = prover.flow.tensor(name)
    if x.shape[-1:] != (keys,) or {*prover.token_axes(name)} - {x.rank - 2}:
        raise Unproven
    return x


def _need_order(prover: Prover, node: NodeProto, is_causal: bool, mask: str, keys: Size) -> None:
    """Require that the operator itself hides later keys, or else that its mask does."""
    host, added = prover.host, None
    if mask:
        x, added = _need_bias(prover, mask, keys), prover.computed(mask)
        if x.dtype == BOOL:
            added = host.op("Where", added, *(host.constant(n, FLOAT32) for n in (0, -math.inf)))
    if mask or not is_causal:
        _check_mask(prover, node, "causal" if is_causal else "hidden", added, keys, (-2, -1))


# Recurrences, and windows over earlier positions.


@_rule("LSTM", "GRU", "RNN")
def recurrent(prover: Prover, node: NodeProto) -> list[Relation]:
    form = attributes_of(node)
    if form.get("direction", b"forward") != b"forward" or input_of(node, 4):
        raise Unproven("runs backwards, or is given the lengths of its rows")
    _need_tokens(prover, node.input[0], form.get("layout", 0))
    prover.need_same(*node.input[1:4], input_of(node, 7))
    for index in range(2 if node.op_type == "LSTM" else 1):
        prover.carry(input_of(node, 5 + index), output_of(node, 1 + index))
    return [SLICE, LAST, LAST]


@_rule("com.microsoft.LinearAttention", "com.microsoft.CausalConvWithState")
def contrib_recurrent(prover: Prover, node: NodeProto) -> list[Relation]:
    is_conv = node.op_type == "CausalConvWithState"
    for name in filter(None, node.input[:1] if is_conv else (*node.input[:3], *node.input[4:])):
        _need_tokens(prover, name, 2 if is_conv else 1)
    prover.need_same(*(node.input[1:3] if is_conv else ()))
    prover.carry(input_of(node, 3), output_of(node, 1))
    return [SLICE, LAST]


@_rule("Scan")
def scan(prover: Prover, node: NodeProto) -> list[Relation]:
    form = attributes_of(node)
    carried = len(node.input) - form["num_scan_inputs"]
    directions = (*form.get("scan_input_directions", ()), *form.get("scan_output_directions", ()))
    if any(directions) or prover.flow.graph.opsets[""] < 9:
        raise Unproven("runs backwards")
    axes = form.get("scan_input_axes") or [0] * form["num_scan_inputs"]
    for name, axis in zip(node.input[carried:], axes, strict=True):
        _need_tokens(prover, name, axis)
    for pair in zip(node.input[:carried], node.output, strict=False):
        prover.carry(*pair)
    prover.need_same(*captures(node))
    return [LAST if index < carried else SLICE for index in range(len(node.output))]


@_rule("Conv", "MaxPool", "AveragePool")
def window(prover: Prover, node: NodeProto) -> list[Relation]:
    """With no padding and no stride along the tokens, a piece holds all that its windows read."""
    form, x = attributes_of(node), node.input[0]
    prover.need(x)
    prover.need_same(*node.input[1:])
    spatial, axes = prover.flow.tensor(x).rank - 2, prover.token_axes(x)
    if len(axes) != 1 or axes[0] < 2 or prover.context_axes(x):
        raise Unproven
    pads, strides = form.get("pads", [0] * 2 * spatial), form.get("strides", [1] * spatial)
    is_padded = any(pads[axes[0] - 2 :: spatial]) or form.get("auto_pad", b"").startswith(b"SAME")
    if is_padded or strides[axes[0] - 2] != 1:
        raise Unproven("pads or skips positions, which each piece would do anew")
    return [SLICE]


@_rule("CumSum")
def over_the_context(prover: Prover, node: NodeProto) -> list[Relation]:
    """A piece has the context from its start, so its running sum is the whole's so far."""
    summed = _summed(prover, node.output[0])
    if not summed or summed[1] not in prover.context_axes(summed[0]):
        raise Unproven
    prover.need(node.input[0])
    if prover.flow.tensor(node.input[0]).axes[summed[1]].factors:
        raise Unproven
    return [SLICE]


@_rule("Add")
def running_sum(prover: Prover, node: NodeProto) -> list[Relation]:
    """The sum of the earlier steps, plus a sum or a running sum over this one."""
    flow = prover.flow
    own, earlier = sorted(node.input, key=lambda name: prover.known[name].relation is CARRIED)
    if prover.known[earlier].relation is not CARRIED or not (summed := _summed(prover, own)):
        raise Unproven
    _need_tokens(prover, *summed)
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
