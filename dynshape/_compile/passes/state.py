"""Graphs that leave the state of their model in place, and return only what is new."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dynshape._compile.ir.facts import Fact, Leak, Tensor, is_native, scalars
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.parts import Caches, Parts
from dynshape._plan.stage import Kept, Update
from dynshape._sizes import at_least


def in_parts(node: Node, inputs: Sequence[Tensor | None], y: Tensor) -> Tensor:
    """Carry the parts of a node's inputs over to its result `y`. Returns what stands for `y`."""
    builder, caches = node.builder, node.builder.caches
    rule = node.operator.parts if caches.state else None
    found = [parts for x in inputs if (parts := caches.parts_of(x))]
    if not rule or caches.parts_of(y) or not (found or any(map(caches.is_cache, inputs))):
        return y
    result, start = None, len(builder.requirements)
    with suppress(Leak), builder.attempt():
        result = rule(node, y, *inputs)
    # A cache starts empty. What these rules emit is right for an empty part.
    needless = {at_least(length, 1) for parts in found for length in parts.lengths}
    added = builder.requirements[start:]
    builder.requirements[start:] = [each for each in added if each.condition not in needless]
    if isinstance(result, Parts):
        caches.parts[y.name] = result
    return result if isinstance(result, Tensor) else y


def with_state_in_place(
    caches: Caches, inputs: Mapping[str, Fact], outputs: Mapping[str, Fact]
) -> tuple[Mapping[str, Fact], Mapping[str, Fact], Kept | None]:
    """The inputs and outputs of the static graph, for those of the model."""
    fed, returned, kept, updates = dict(inputs), dict(outputs), [], {}
    empty: list[str] = []
    for source, output in caches.state.items():
        x, y = inputs.get(source), outputs.get(output or "")
        if not isinstance(x, Tensor) or not is_native(x.dtype):
            continue
        if output is None or stands_for_unchanged(y):
            kept.append(source)
            # OpenVINO cannot compile a graph that has a constant as an output.
            if output and y and not scalars(y) and len(returned) > 1:
                del returned[output]
                empty.append(output)
        elif isinstance(y, Tensor) and (found := _update(caches, x, y)):
            update, new = found
            if new is None and len(returned) == 1:
                continue  # A graph needs an output.
            del returned[output]
            if new:
                update = replace(update, new=_unused(f"{output}/new", {**fed, **returned}))
                returned[update.new] = new
                fed[source] = x if update.room is None else x.but(axes=new.axes)
            kept.append(source)
            updates[output] = update
    must_be_zero = {
        _unused(f"must_be_zero{i}", returned): x for i, x in enumerate(caches.must_be_zero.values())
    }
    keeps = (
        Kept(tuple(kept), updates, tuple(must_be_zero), tuple(empty))
        if kept or must_be_zero
        else None
    )
    return fed, returned | must_be_zero, keeps


def stands_for_unchanged(y: Fact | None) -> bool:
    """Optimum's merged decoders return a tensor with no rows for a cache that stays as it is."""
    return isinstance(y, Tensor) and y.shape[:1] == (0,)


def _update(caches: Caches, x: Tensor, y: Tensor) -> tuple[Update, Tensor | None] | None:
    if y.name == x.name and y.shape == x.shape:
        return Update(x.name), None
    if (written := caches.written.get(y.name)) and written.source == x.name:
        return Update(x.name, written.axis, room=written.result.shape[written.axis]), written.result
    if (parts := caches.parts_of(y)) and parts.is_plain and parts.old.name == x.name:
        return Update(x.name, parts.axis), parts.new
    return None


def _unused(name: str, taken: Mapping[str, Fact]) -> str:
    return _unused(f"{name}~", taken) if name in taken else name
