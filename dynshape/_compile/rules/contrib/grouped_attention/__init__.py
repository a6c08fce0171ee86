"""GroupQueryAttention, in one graph for a prompt, a further piece of one, and a single token."""

from dataclasses import replace

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Leak, Tensor, require_fixed
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.rules.contrib.grouped_attention.apart import can_be_taken_apart, taken_apart
from dynshape._compile.rules.contrib.grouped_attention.fused import fused, over_a_window
from dynshape._compile.rules.contrib.grouped_attention.kept import (
    at_the_end,
    is_kept,
    room_to_write,
)
from dynshape._compile.rules.contrib.grouped_attention.rows import Inputs, rows_of
from dynshape._compile.rules.standard.heads import (
    ATTENTION,
    fits_scores,
    has_current_kernels,
    in_shape,
    nonempty,
)
from dynshape._sizes import Size, at_least, is_padded


@rule("GroupQueryAttention", domain=MICROSOFT, traits=ATTENTION | Trait.SPARE_ROOM)
def grouped_attention(
    node: Node,
    *inputs: Tensor | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    causal: int = 1,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float = 0,
    k_norm_epsilon: float = 0,
) -> list[Tensor]:
    given = Inputs(*inputs)  # type: ignore[arg-type]
    (_, length, hidden), past = given.q.shape, given.past_k.shape[2] if given.past_k else 0
    if is_padded(hidden) or given.total.value is None:
        raise Leak("its width is padded, or its total length is only known at run time")
    if given.counts or kv_cache_bit_width == 4 or (given.past_k and not all(node.wanted[1:3])):
        raise Leak("its rule does not know this form of cache")
    total = given.total.value.item()
    node.depends(GLOBAL, length, past, total, hidden)
    width = hidden // (num_heads if given.k else num_heads + 2 * kv_num_heads)
    given = _checked(node, given, total, width)
    if sliding_window_cache:
        return over_a_window(node, given, total, width)
    with node.repairing("place the new tokens by their real number", length, past, total):
        rows = rows_of(node, given, past, total)
        # A first prompt reads nothing of its cache, but for the type of a quantised one.
        if total == length and not given.k_scale:
            given = replace(given, past_k=None, past_v=None)
        if given.bias and rows.is_tiled:  # A single key is never tiled, so no finite bias hides it.
            given = replace(given, bias=node.op("Mul", given.bias, at_least(total, 2)))
        if is_kept(node, given, rows):
            room = room_to_write(node, given, rows)
            if room is not None and _can_stay_fused(node, given):
                return fused(node, given, at_the_end(node, given, rows), width, room)
            if can_be_taken_apart(given):  # The kernel would copy the cache.
                return taken_apart(node, given, at_the_end(node, given, rows), width)
        return (fused if _can_stay_fused(node, given) else taken_apart)(node, given, rows, width)


def _can_stay_fused(node: Node, given: Inputs) -> bool:
    """Whether the fused repair applies. It relies on what the CPU's kernel does with padding."""
    form = node.parameters
    if not node.builder.target.attends_as_cpu or form.get("causal") == 0 or form.get("qk_output"):
        return False
    if not given.past_k:  # The kernel would count positions on to the end of the bucket.
        return node.wants(2) and not given.positions
    # Only current kernels add several tokens to each of several rows.
    return 1 in given.q.shape[:2] or has_current_kernels(node)


def _checked(node: Node, given: Inputs, total: Size, width: Size) -> Inputs:
    """State what the operator needs of its sizes."""
    (batch, length, _), form = given.q.shape, node.parameters
    nonempty(node, given.q)
    require_fixed(given.cos, given.sin, given.sinks, given.k_scale, given.v_scale)
    require_fixed(given.q_norm, given.k_norm)
    new = [batch, length, form["kv_num_heads"] * width]
    old = [batch, form["kv_num_heads"], given.past_k.shape[2] if given.past_k else 0, width]
    shapes = {"k": new, "v": new, "past_k": old, "past_v": old, "positions": [batch, length]}
    for name, shape in shapes.items():
        if x := getattr(given, name):
            for pair in zip(x.shape, shape, strict=True):
                node.equal(*pair)
    if given.bias:
        fits_scores(node, given.bias, [batch, form["num_heads"], length, total])
    node.require(total, ">=", length, real_only=True)
    if given.cos:
        node.require(total, "<=", given.cos.shape[0], certain=True, real_only=True)
    node.equal(given.lasts.shape[0], batch)
    given = replace(given, lasts=in_shape(node, given.lasts, batch))
    return given if form.get("do_rotary") else replace(given, cos=None, sin=None, positions=None)
