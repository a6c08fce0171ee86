"""Where GroupQueryAttention puts the new tokens of each row.

It writes them at a *start*, and a query sees the keys up to its own. The start is 0 if the total
length is that of the new tokens. Otherwise they end at the row's last position. Padding changes
both of these tests, so the starts are worked out from real sizes.
"""

import math
from dataclasses import dataclass, replace

from dynshape._compile.ir.facts import FLOAT32, INT32, INT64, Axis, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.repairs import filled
from dynshape._compile.rules.standard.heads import (
    by_row,
    has_current_kernels,
    places,
    shared,
)
from dynshape._compile.rules.standard.index import at_most
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, equal, maximum, position


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor | None  # Without these two, `q` packs all three.
    v: Tensor | None
    past_k: Tensor | None
    past_v: Tensor | None
    lasts: Tensor
    total: Tensor
    cos: Tensor | None = None
    sin: Tensor | None = None
    positions: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    counts: Tensor | None = None  # How many of each row's new tokens to take.


@dataclass(frozen=True)
class Rows:
    """Where the new tokens lie in the cache."""

    batch: Size
    length: Size
    past: Size
    total: Size
    capacity: Size  # The length of the cache that is returned.
    start: Size | Tensor
    lasts: Tensor | None  # If a row of a first prompt may end before its tokens do.
    is_tiled: bool  # See `is_tiled`.

    @property
    def key(self) -> tuple[object, ...]:
        return tuple(x.name if isinstance(x, Tensor) else x for x in vars(self).values())


def is_tiled(node: Node, given: Inputs) -> bool:
    """Whether the kernel computes in tiles, which gives 0 for a query that sees no key.

    Otherwise a query past the end of its row has the window of the row's last one.
    """
    extras = ("softcap", "smooth_softmax", "qk_output")
    is_plain = not (given.sinks or any(map(node.parameters.get, extras)))
    is_plain &= node.parameters.get("causal") != 0
    return is_plain and given.q.dtype == FLOAT32 and has_current_kernels(node)


def window_of(node: Node) -> int:
    """How many keys a query sees, its own included, or -1. Before 1.24 it saw one more."""
    size: int = node.parameters.get("local_window_size", -1)
    return size + 1 if size >= 0 and node.builder.target.release < (1, 24) else size


def rows_of(node: Node, given: Inputs, past: Size, total: Size) -> Rows:
    (batch, length, _), lasts = given.q.shape, given.lasts
    capacity, ragged = _capacity(node, length, past, total), None if length == 1 else lasts
    rows = Rows(batch, length, past, total, capacity, 0, ragged, is_tiled(node, given))
    known = [lasts.formula] if lasts.value is None else lasts.value.flat
    if all(last == total - 1 for last in known):
        return replace(rows, start=total - length, lasts=None)
    if total == length:
        return rows

    def starts() -> Tensor:
        ends = by_row(node, at_most(node, lasts, capacity - 1))
        start = node.op("Mul", node.op("Sub", ends, length - 1), 1 - equal(total, length))
        return filled(node, start, 0)

    return replace(rows, start=shared(node, ("starts", lasts.name, rows.key), starts))


def _capacity(node: Node, length: Size, past: Size, total: Size) -> Size:
    """A cache grows by the new tokens, or else is a buffer that already has room for them."""
    if total == length:
        return maximum(past, length)
    excess = node.builder.witnessed(total - past)
    is_buffer = isinstance(past, int) and past > 0 if excess is None else excess <= 0
    if total == past + length or (not is_buffer and node.guess(total, past + length)):
        return past + length
    if excess is not None and excess > 0:
        raise Leak("its cache neither grows by the new tokens nor has room for them")
    node.require(total, "<=", past, real_only=True)
    return past


def order_of(node: Node, rows: Rows, keys: Size) -> Tensor:
    """0 for the keys that each query sees, and -inf for the others."""
    window, causal = window_of(node), node.parameters.get("causal", 1)

    def ends_before(last: Tensor, key: Tensor) -> Tensor:
        # QNN cannot compile a comparison with a minimum of integers that broadcasts.
        flags = node.op("Less", last, key)
        if not rows.lasts:
            return flags
        return node.op("Or", flags, node.op("Less", by_row(node, rows.lasts), key))

    def order() -> Tensor:
        here, key = places(node, rows.length, 2, rows.start), places(node, keys, 3)
        last = here if causal else node.op("Add", places(node, 1, 2, rows.start), rows.length - 1)
        added = node.op("Where", ends_before(last, key), -math.inf, node.constant(0, FLOAT32))
        if window < 0:
            return added
        far = places(node, keys, 3, window)
        inside = node.op("Less", here, far) if rows.is_tiled else ends_before(last, far)
        return node.op("Where", inside, added, -math.inf)

    return shared(node, ("order", rows.key, keys, window, causal), order)


def heeded_positions(node: Node, given: Tensor, length: Size, total: Size) -> Tensor:
    """On a first prompt, every row counts on from the very first of the given positions."""
    node.across(given, [0, 1])

    def choose() -> Tensor:
        first = sliced(node, sliced(node, given, 0, 0, 1), 1, 0, 1)
        steps = node.builder.vector(position(), [Axis(1), Axis(length)], INT64)
        is_prompt = node.op("Less", 0, node.constant([equal(total, length)], INT32))
        return node.op("Where", is_prompt, node.op("Add", first, steps), given)

    return shared(node, ("positions", given.name, total), choose)


def resized(node: Node, x: Tensor, axis: int, size: Size) -> Tensor:
    """`x` cut short along an axis, or extended with zeros."""
    if (room := maximum(x.shape[axis], size) - x.shape[axis]) != 0:
        x = node.op("Pad", x, pads=[room * (i == x.rank + axis) for i in range(2 * x.rank)])
    return sliced(node, x, axis, 0, size)
