"""Attention only looks back if its keys are the cache, and a mask hides those of later pieces."""

import math
from functools import partial

from onnx import NodeProto

from dynshape._compile.ir import spans
from dynshape._compile.ir.facts import BOOL, FINITE, FLOAT32, Tensor
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.flow import (
    QUANTIZERS,
    VIEWS,
    Flow,
    Unproven,
    attributes_of,
    input_of,
    kind_of,
    output_of,
)
from dynshape._compile.proofs.prover import CARRIED, SLICE, PieceRelation, Prover, rule
from dynshape._compile.rules.halves import mentions_halves
from dynshape._compile.rules.special_values import PASSING_INFINITY
from dynshape._compile.rules.standard.contraction import labels_of
from dynshape._plan.pieces import Test
from dynshape._sizes import Size, all_dims, equal

# After these, a score differs from the same chain applied to 0 by about the score's own size.
_MASKING = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Clip", "Where", "Cast")
_PRODUCTS = (
    *("MatMul", "Einsum", "Gemm", "MatMulInteger", "QLinearMatMul"),
    *("com.microsoft.FusedMatMul", "com.microsoft.MatMulNBits"),
)
# These scale, cap or move the elements of their first input, and add no mask to them.
_KEEPING_SCALE = (
    *(*VIEWS, *QUANTIZERS, "Transpose", "Expand", "Slice", "Gather", "GatherElements"),
    *("Cast", "Mul", "Div", "Neg", "Tanh", "Relu", "LeakyRelu"),
)
_CHOOSING = ("Max", "Min", "Clip", "Where", "Concat", "Split", "Tile")
_KEEPING_FINITE = {*PASSING_INFINITY, *_PRODUCTS, *QUANTIZERS, "Add", "Sub", "Mul"}
# The position of the cached keys, and those of any weights that the operator applies to queries.
_ATTENDING: dict[str, tuple[int, tuple[int, ...]]] = {
    "Softmax": (0, ()),
    "Attention": (4, ()),
    "com.microsoft.Attention": (4, (1,)),
    "com.microsoft.MultiHeadAttention": (6, (3,)),
}
_HARMLESS = 1e27  # No score below this gets past a mask in single precision.
# A mask of keys must be weaker than the one that hides later keys.
_LOWEST_FILTER, _LOWEST_HALF_FILTER = -1e28, -3e4


def has_half_state(flow: Flow) -> bool:
    """Whether all floats of the state are float16, so that no mask can be lower than -65504."""
    state = (flow.tensor(name) for name in flow.state)
    return {x.dtype.name for x in state if x.is_float} == {"float16"}


class Scores:
    """What bounds the scores that only a mask hides: `queries` times `keys`, times a `scale`.

    The keys are inputs of the state. A scale of infinity says that they give no bound, and one of 0
    that the magnitudes of the scores are known to be small.
    """

    def __init__(self, prover: Prover) -> None:
        self._prover, self._flow = prover, prover.flow
        self.queries, self.keys, self.scale = set[str](), set[str](), 0.0
        pasts, state = {*prover.pasts}, self._flow.state
        caches = {name for name in state if all_dims(self._flow.tensor(name).shape) & pasts}
        self.magnitudes = self._flow.magnitudes(caches)
        is_single = not mentions_halves(self._flow.graph.proto)
        self.has_halves = False  # A score or its mask is float16 at some point.
        for node in self._flow.graph.nodes:
            kind, form, given = kind_of(node), attributes_of(node), partial(input_of, node)
            if kind not in _ATTENDING or prover.known[node.output[0]].relation is not SLICE:
                continue
            if kind == "Softmax":
                if not self._flow.is_pointwise(node, prover.pasts):
                    self._follow(given(0), 1, are_scores=is_single)
            elif not form.get("unidirectional"):  # That kernel overwrites the later scores.
                past, offsets = _ATTENDING[kind]
                self.queries.add(self._flow.source(given(0)))
                scale = math.inf if any(map(given, offsets)) else abs(form.get("scale", 1))
                self._follow(given(past) or given(1), max(scale, 1))

    def _follow(self, name: str, scale: float, are_scores: bool = False) -> None:
        """Go back from a tensor that is multiplied by `scale` on its way to a softmax.

        It stops at small ones that `are_scores` in single precision, and not keys.
        """
        flow, computable = self._flow, self._prover.computable
        self.has_halves |= (is_half := flow.tensor(name := flow.source(name)).dtype == "float16")
        if are_scores and self.magnitudes.of(flow.facts[name]) * scale < _HARMLESS:
            return
        if name in flow.state:
            self.keys.add(name)
            self.scale = max(self.scale, float(scale))
        if name in computable or (node := flow.makers.get(name)) is None:
            return
        given = {n: x for n in node.input if isinstance(x := flow.facts.get(n), Tensor)}
        given = {n: x for n, x in given.items() if x.is_float or n not in computable}
        self.has_halves |= any(x.dtype == "float16" for x in given.values())
        pasts, kind = {*self._prover.pasts}, kind_of(node)
        cached = [n for n, x in given.items() if n not in computable and all_dims(x.shape) & pasts]
        others = [n for n in given if n not in cached]
        is_pair = len(cached) == len(others) == 1
        if kind in _PRODUCTS and is_pair and self._prover.token_axes(others[0]):
            self.queries.add(flow.source(others[0]))
            scale = max(scale, is_half)  # It may overflow before it is scaled down.
        elif kind in ("Mul", "Div") and is_pair:
            span = given[others[0]].span or FINITE
            span = span if kind == "Mul" else spans.inverted(span) or FINITE
            scale *= spans.absolute(span)[1] or 1
        elif kind in ("Add", "Sub"):
            scale *= len(cached)
        elif kind in ("Mul", "Div", *QUANTIZERS) or kind not in (*_KEEPING_SCALE, *_CHOOSING):
            self.scale = math.inf
        for each in cached:
            self._follow(each, scale, are_scores and kind not in _PRODUCTS)


# Attention that is spelt out.


@rule("Softmax")
def softmax(prover: Prover, node: NodeProto) -> list[PieceRelation]:
    (scores,), opset = node.input, prover.flow.graph.opsets[""]
    prover.need(scores)
    x = prover.flow.tensor(scores)
    axis = x.axis(attributes_of(node).get("axis", -1 if opset >= 13 else 1))
    if prover.context_axes(scores) != [axis] or (opset < 13 and axis != x.rank - 1):
        raise Unproven
    _need_masked(prover, node, "hidden", _mask_in(prover, scores), scores)
    return [SLICE]


@rule("MatMul", "Einsum")
def weighed(prover: Prover, node: NodeProto) -> list[PieceRelation]:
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
    factors = [*node.input]
    if not (zero := next((name for name in factors if _is_cleared(prover, node, name)), None)):
        raise Unproven("sums over keys that no mask is known to hide")
    factors.remove(zero)
    for name in factors:
        _need_zero_kept(prover, node, "Mul", name)
    return [SLICE]


def _mask_in(prover: Prover, name: str) -> str | None:
    """A tensor of the host graph that is what these scores would be if all products were 0.

    None stands for 0. A mask that the host cannot compute is unproven, since it may hide the
    earlier keys as deeply as the causal mask hides the later ones.
    """
    flow, host = prover.flow, prover.host
    if (name := flow.source(name)) in prover.computable:
        return host.shared(name)
    if _is_product(prover, name):
        return None
    unseen = Unproven("has scores whose mask cannot be computed before the run")
    node = flow.makers.get(name)
    if node is None or kind_of(node) not in (*_MASKING, *VIEWS, "Transpose"):
        raise unseen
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
        raise unseen
    is_scaled = node.op_type in ("Mul", "Div")
    if (is_scaled and len(unknown) > 1) or (node.op_type == "Div" and node.input[1] in unknown):
        raise unseen
    if not any(masks.values()):
        return None
    inputs = (n and (masks[n] or host.constant(0, flow.tensor(n).dtype)) for n in node.input)
    return host.op(node.op_type, *inputs, like=node)


def _is_product(prover: Prover, name: str) -> bool:
    """Whether a tensor is a product, or a sum of some, that was at most scaled, capped or moved."""
    flow = prover.flow
    if (node := flow.makers.get(name := flow.source(name))) is None or name in prover.computable:
        return False
    if (kind := kind_of(node)) in ("Add", "Sub"):
        return all(_is_product(prover, each) for each in node.input)
    if kind in _KEEPING_SCALE:
        return any(_is_product(prover, each) for each in node.input[: 2 if kind == "Mul" else 1])
    return kind in _PRODUCTS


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
        zero = next((each for each in factors if _is_cleared(prover, reader, each)), None)
        if zero and kind in ("Mul", "Div"):
            _need_zero_kept(prover, reader, kind, inputs[inputs[0] == zero])
        return zero is not None
    if kind != "Where":
        return False
    chosen, other = (_is_cleared(prover, reader, each) for each in inputs[1:])
    if chosen == other or inputs[0] not in prover.computable:
        return chosen and other
    condition = prover.host.shared(inputs[0])
    condition = prover.host.op("Not", condition) if chosen else condition
    _need_masked(prover, reader, "cleared", condition, name)
    return True


def _need_zero_kept(prover: Prover, reader: NodeProto, op: str, name: str) -> None:
    """Require that a Mul or a Div by this tensor makes no NaN of a 0 that no piece computes."""
    flow, host, name = prover.flow, prover.host, prover.flow.source(name)
    x, has_keys = flow.tensor(name), bool(prover.context_axes(name))
    has_pairs = has_keys and bool(prover.token_axes(name))
    node = flow.makers.get(name)
    inputs = [*filter(None, node.input if node else ())]
    # What continues a cache becomes state, which the session checks.
    is_cache = any(prover.known[each].relation is CARRIED for each in inputs)
    if not x.is_float or (op == "Mul" and (is_cache or name in flow.graph.constants)):
        return
    is_safe = op == "Mul" and not flow.is_suspect(name)
    if name in prover.computable and (prover.computable[name] or not is_safe):
        zero = host.op(op, host.constant(0, x.dtype), host.shared(name))
        if has_pairs:
            _need_masked(prover, reader, "cleared", zero, name)
        else:
            prover.check("zero", zero, f"{origin_of(reader)} would make NaN of a hidden key's 0")
    elif not is_safe:
        if op == "Div" or has_pairs or not has_keys or kind_of(node) not in _KEEPING_FINITE:
            raise Unproven("hides later keys by a product with 0, which may be NaN")
        for each in inputs:  # It may only be a suspect because the cache is.
            _need_zero_kept(prover, reader, op, each)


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


@rule("com.microsoft.GroupQueryAttention")
def grouped_attention(prover: Prover, node: NodeProto) -> list[PieceRelation]:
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
        why = f"{origin_of(node)} would get a single key, which its bias cannot hide"
        prover.check("zero", host.op("Identity", host.constant(equal(keys, 1))), why)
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


@rule("Attention")
def attention(prover: Prover, node: NodeProto) -> list[PieceRelation]:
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


@rule("com.microsoft.MultiHeadAttention", "com.microsoft.Attention")
def contrib_attention(prover: Prover, node: NodeProto) -> list[PieceRelation]:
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
        lowest = _LOWEST_HALF_FILTER if bias and has_half_state(prover.flow) else _LOWEST_FILTER
        if prover.flow.tensor(mask).rank < 2 or form.get("mask_filter_value", 0) < lowest:
            raise Unproven("has a mask that may hide all keys from a position")
        _need_bias(prover, mask, keys)
    _need_order(prover, node, is_causal, bias, keys)
    return [SLICE] * (1 + len(pasts))


def _need_caches(prover: Prover, node: NodeProto, qkv: list[str], pasts: list[str]) -> Size:
    """Require keys and values for the whole context, and return its length."""
    flow = prover.flow
    for name in filter(None, qkv if pasts[0] else qkv[:1]):
        prover.need_tokens(name, -2)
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
    _need_zero_kept(prover, node, "Mul", caches[-1])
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
