"""Fused attention. Its repair gave it a bias that hides the padded keys, and now other segments."""

import math
from dataclasses import replace

from dynshape._compile.ir.facts import INT32, Axis, Leak, axes_of
from dynshape._compile.ir.merging.frames import Frame, Value
from dynshape._compile.ir.merging.moves import (
    aligned,
    confined,
    expanded,
    holding,
    in_front,
    put_back,
    unpacked,
    viewed,
    watched,
)
from dynshape._compile.ir.merging.site import Site, merging_rule
from dynshape._compile.ir.program import SizeTensor
from dynshape._compile.ir.registry import MICROSOFT
from dynshape._compile.ir.repairs import cast
from dynshape._sizes import position


@merging_rule("Attention")
def attention(site: Site, q: Value, k: Value, *rest: Value | None) -> list[Value]:
    if q.rank != 4:
        return _without_lanes(site)
    return _biased(site, 3, q.frame.axes[0], q.frame.axes[2], k.frame.axes[2], causal="is_causal")


@merging_rule("Attention", domain=MICROSOFT)
def projected_attention(site: Site, x: Value, *rest: Value | None) -> list[Value]:
    batch, length, _ = x.frame.axes
    site = _with_flags(site, 3, batch, length, signed=False)
    return _biased(site, 5, batch, length, length, causal="unidirectional")


@merging_rule("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(site: Site, q: Value, k: Value, *rest: Value | None) -> list[Value]:
    keys = k.frame.axes[2 if k.rank == 4 else 1]
    site = _with_flags(site, 4, q.frame.axes[0], keys)
    return _biased(site, 5, q.frame.axes[0], q.frame.axes[1], keys, causal="unidirectional")


@merging_rule("RotaryEmbedding")
@merging_rule("RotaryEmbedding", domain=MICROSOFT)
def rotary(site: Site, *inputs: Value | None) -> list[Value]:
    """Its positions only choose rows of a table, so they may restart."""
    return site.pointwise()


@merging_rule("EmbedLayerNormalization", domain=MICROSOFT)
def embed_norm(site: Site, ids: Value, *rest: Value | None) -> list[Value]:
    """It is given positions that restart, and the ones of its mask are counted for each seat."""
    if not ids.frame.lanes:
        return site.unchanged()
    given: list[Value | None] = [ids, *rest, *[None] * (8 - len(rest))]
    *others, mask, positions = given
    if not ids.frame.lane(1) or any(x.lifted for x in (*others, mask) if x):
        raise Leak("this form of it cannot take other sizes for each request")
    positions = positions or _positions(site, ids.frame.axes[1])
    places = expanded(site, aligned(site, positions, ids.frame), ids.tensor.shape)
    frames = [site.frame(output=i) for i in range(len(site.results))]
    results = site.again([*(x.tensor if x else None for x in others), None, places], frames)
    if len(results) > 1:
        ones = unpacked(site, mask or ids)
        ones = cast(site.node, site.node.op("Equal", ones, 1), INT32)
        counts = site.node.op("ReduceSum", ones, axes=[2], keepdims=0)
        results[1] = put_back(site, counts if mask else site.node.op("Mul", counts, 0), frames[1])
    return results


def _without_lanes(site: Site) -> list[Value]:
    if any(x.frame.lanes for x in site.inputs if x):
        raise Leak("it is not in the form that its repair gives it")
    return site.unchanged()


def _with_flags(site: Site, slot: int, batch: Axis, keys: Axis, signed: bool = True) -> Site:
    """A mask that is a length for each request cannot describe a row of several. Flags can."""
    given, frame = list(site.inputs), site.scheme.frame([batch, keys])
    ends = given[slot] if slot < len(given) else None
    if not (ends and ends.rank == 1 and frame.lanes):
        return site
    if (key := ("flags", ends.tensor.name, keys.size, signed)) not in site.draft.memo:
        column, front = frame.without([1]), in_front(site, ends)
        if not signed:  # Its kernel fails on a negative length, and so does this Gather.
            op, zero = site.node.op, site.node.constant([0], INT32)
            front = op(
                "Add", front, op("Gather", zero, cast(site.node, op("Less", front, 0), INT32))
            )
        limits = put_back(site, viewed(site, front, [*front.shape, 1]), column)
        places = _positions(site, keys)
        flags = site.node.op("Less", aligned(site, places, frame), aligned(site, limits, frame))
        site.draft.memo[key] = cast(site.node, flags, INT32)
    given[slot] = holding(frame, site.draft.memo[key])
    return replace(site, inputs=given)


def _positions(site: Site, along: Axis) -> Value:
    counting = SizeTensor("positions", INT32, (1, along.size), along=position())
    return site.draft.sized(counting, [Axis(1), along])


def _biased(
    site: Site, slot: int, batch: Axis, queries: Axis, keys: Axis, causal: str
) -> list[Value]:
    """The operator takes a bias of [batch, heads, queries, keys] as its input number `slot`."""
    given = [*site.inputs, *[None] * (slot + 1 - len(site.inputs))]
    bias, others = given[slot], [x for index, x in enumerate(given) if x and index != slot]
    heads = bias.frame.axes[-3] if bias and bias.rank > 2 else Axis(1)
    scores = site.scheme.frame([batch, heads, queries, keys])
    if not scores.lanes and site.is_plain:
        return site.unchanged()
    if any(x.lifted or (scores.lanes and x.is_seated) for x in others) or not site.step.outputs[0]:
        raise Leak("this form of it cannot take other sizes for each request")
    if scores.lanes:
        lane = scores.lane(3)
        if not lane or any(len(each.parts) > 1 for x in others for each in x.frame.lanes):
            raise Leak("its queries and its keys are not packed alike")
        if queries != keys and site.parameter(causal):
            raise Leak("its causal order counts from the start of the row")
        if site.node.builder.target.saturates:
            raise Leak("on this provider, a large score of one request could outweigh its mask")
        bias = holding(scores, confined(site, bias or _zero(site), scores, lane, -math.inf))
    assert bias
    full = aligned(site, bias, scores)
    if full.rank > scores.rank:
        raise Leak("its bias differs between requests, but it has no batch")
    shape = [*[1] * (4 - full.rank), *full.shape[:-2], *site.scheme.allocated(scores, 1)[2:]]
    tensors = [x.tensor if x else None for x in given]
    tensors[slot] = expanded(site, full, shape)
    frames = [site.frame(*(x.frame for x in others), output=i) for i in range(len(site.results))]
    y, *rest = site.again(tensors, frames)
    return [watched(site, y) if scores.lanes else y, *rest]


def _zero(site: Site) -> Value:
    return Value(Frame(axes_of([1])), site.node.constant([0], site.results[0].dtype))
