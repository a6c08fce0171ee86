"""GroupQueryAttention by its own kernel."""

import math
from dataclasses import replace

from dynshape._compile.ir.facts import INT32, Axis, Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.parts import Written
from dynshape._compile.ir.repairs import cast, filled
from dynshape._compile.rules.contrib.grouped_attention.rows import (
    Inputs,
    Rows,
    heeded_positions,
    order_of,
    resized,
    window_of,
)
from dynshape._compile.rules.standard.heads import (
    has_current_kernels,
    in_shape,
    shared,
)
from dynshape._compile.rules.standard.index import at_most, table_rows
from dynshape._compile.rules.standard.slices import sliced
from dynshape._sizes import Size, at_bucket, equal, is_padded, maximum


def fused(
    node: Node, given: Inputs, rows: Rows, width: Size, room: Size | None = None
) -> list[Tensor]:
    """The kernel adds a whole bucket of tokens at each start. Those of the padding are zeros.

    With `room`, its pasts have that length, and it writes into them.
    """
    batch, length, form = rows.batch, rows.length, node.parameters
    keys = rows.past + length if given.past_k else length
    q = given.q if given.k else filled(node, given.q, 0, [1])
    k, v = (x and filled(node, x, 0, [1]) for x in (given.k, given.v))
    is_batched = given.past_k and 1 not in (batch, length)
    ready = replace(
        _with_tables(node, given, rows.length, rows.total, keys),
        q=q,
        k=k,
        v=v,
        lasts=shared(node, ("lasts", rows.key), lambda: _last_of_bucket(node, rows)),
        total=node.constant(at_bucket(keys), INT32),
        bias=_bias(node, given, rows, keys),
        counts=_for_each_row(node, at_bucket(length), batch) if is_batched else None,
    )
    cache = [batch, form["kv_num_heads"], keys if room is None else room, width]
    shapes = [[batch, length, form["num_heads"] * width], cache, cache]
    has_window_in_bias = rows.lasts and not rows.is_tiled and window_of(node) > 0
    changes = {"local_window_size": -1} if has_window_in_bias else {}
    y, *presents = node.emit_all(shapes, *vars(ready).values(), **changes)
    dtype = given.past_k.dtype if given.past_k else q.dtype
    presents = [x.but(dtype=dtype) for x in presents]
    if room is None:
        return [y, *(resized(node, x, 2, rows.capacity) for x in presents)]
    wholes = [sliced(node, x, 2, 0, rows.capacity) for x in presents]
    for past, x, whole in zip((given.past_k, given.past_v), presents, wholes, strict=True):
        assert past
        node.builder.caches.written[whole.name] = Written(past.name, x, 2)
    return [y, *wholes]


def _last_of_bucket(node: Node, rows: Rows) -> Tensor:
    steps = at_bucket(rows.length) - 1
    if not isinstance(rows.start, Tensor):
        return _for_each_row(node, rows.start + steps, rows.batch)
    return in_shape(node, node.op("Add", rows.start, steps), rows.batch)


def _for_each_row(node: Node, size: Size, batch: Size) -> Tensor:
    """The same number for every row. So it does not make a row depend on its place in the batch."""
    return node.builder.vector(size, [Axis(batch)], INT32, shown=False)


def _bias(node: Node, given: Inputs, rows: Rows, keys: Size) -> Tensor | None:
    """The bias for all `keys`.

    In a first prompt it also ends rows, which the kernel takes as full.
    """
    bias = given.bias and resized(node, given.bias, 3, keys)
    if bias and rows.is_tiled and is_padded(rows.length):
        # The rule turns the infinite bias of a single key into NaN. The kernel for several tokens
        # would take that row for one that is hidden, but both kernels give NaN for +inf.
        is_single = node.op("Less", 0, node.constant([equal(rows.length, 1)], INT32))
        bias = node.op("Where", node.op("And", node.op("IsNaN", bias), is_single), math.inf, bias)
    if not rows.lasts:
        return bias
    order = cast(node, order_of(node, rows, keys), given.q.dtype)
    return node.op("Add", order, bias) if bias else order


def _with_tables(node: Node, given: Inputs, length: Size, total: Size, keys: Size) -> Inputs:
    """Rotary tables that reach to the end of the bucket, and positions that stay within them."""
    if not (given.cos and given.sin):
        return given

    def extended(table: Tensor) -> Tensor:
        size = maximum(table.shape[0], at_bucket(keys))
        return shared(node, ("table", table.name, size), lambda: resized(node, table, 0, size))

    positions = given.positions and heeded_positions(node, given.positions, length, total)
    positions = positions and table_rows(node, positions, given.cos.shape[0])
    return replace(given, cos=extended(given.cos), sin=extended(given.sin), positions=positions)


def over_a_window(node: Node, given: Inputs, total: Size, width: Size) -> list[Tensor]:
    """The kernel evicts old keys by the length of its cache, so only the new tokens are padded."""
    (batch, length, _), past = given.q.shape, given.past_k
    if not (past and has_current_kernels(node)) or node.wants(3):
        raise Leak("its kernel would take padded tokens into a cache that slides")
    node.require(past.shape[2], "==", at_bucket(past.shape[2]))
    with node.repairing("count the real tokens", batch, length, total):
        lasts = at_most(node, given.lasts, total - 1)
        ready = replace(
            _with_tables(node, given, length, total, total + length),
            lasts=lasts,
            total=node.constant(at_bucket(total), INT32),
            counts=node.op("Min", node.op("Add", lasts, 1), length),
        )
    shapes = [[batch, length, node.parameters["num_heads"] * width], past.shape, past.shape]
    y, *presents = node.emit_all(shapes, *vars(ready).values())
    return [y, *(x.but(dtype=past.dtype) for x in presents)]
