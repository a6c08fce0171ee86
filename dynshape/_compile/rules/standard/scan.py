"""Scan, which skips its padded steps. For a provider that lacks it, it becomes a Loop."""

from collections.abc import Sequence

import numpy as np
from onnx import GraphProto, numpy_helper

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import (
    BOOL,
    INT64,
    Axis,
    Leak,
    Tensor,
)
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Body, live, nested
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import compact, mask, take, viewed_as
from dynshape._compile.rules.standard.control import Emitter, either, subgraph
from dynshape._compile.rules.standard.layout import moved_axis
from dynshape._sizes import (
    at_bucket,
    is_padded,
    position,
)


@rule("Scan", since=9, traits=Trait.POINTWISE)
def scan(
    node: Node,
    *inputs: Tensor,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Tensor]:
    states, sequences = inputs[:-num_scan_inputs], list(inputs[-num_scan_inputs:])
    for index, x in enumerate(sequences):
        x = moved_axis(node, x, x.axis(scan_input_axes[index]) if scan_input_axes else 0, 0)
        backwards = scan_input_directions and scan_input_directions[index]
        sequences[index] = _reversed(node, x) if backwards else x
    results = scanned(node, states, sequences, lambda *given: node.inline(body, given))
    for index, y in enumerate(results[len(states) :]):
        y = _reversed(node, y) if scan_output_directions and scan_output_directions[index] else y
        axis = y.axis(scan_output_axes[index]) if scan_output_axes else 0
        results[len(states) + index] = moved_axis(node, y, 0, axis)
    return results


def _reversed(node: Node, x: Tensor) -> Tensor:
    return take(node, x, 0, x.shape[0] - 1 - position(), x.shape[0])


def scanned(
    node: Node, states: Sequence[Tensor], sequences: Sequence[Tensor], step: Emitter
) -> list[Tensor]:
    """A forward Scan along axis 0. Padded steps are skipped, since they might fail."""
    count = sequences[0].shape[0]
    for x in sequences[1:]:
        count = node.equal(count, x.shape[0])
    node.depends(GLOBAL, count)
    formals = [node.argument(x) for x in states]
    formals += [node.argument(x, x.axes[1:]).but(span=x.span) for x in sequences]

    def real_step(*given: Tensor) -> list[Tensor]:
        results = list(step(*given))
        for index, old in enumerate(states):
            for pair in zip(old.shape, results[index].shape, strict=True):
                node.equal(*pair)
            results[index] = compact(node, results[index]).but(axes=formals[index].axes)
        return results

    def any_step(*given: Tensor) -> list[Tensor]:
        run = subgraph(node, [], lambda: real_step(*given[:-1]))
        kept, made = given[: len(states)], run.outputs[len(states) :]
        with node.repairing("skip the padded steps", count):
            skip = subgraph(node, [], lambda: [*kept, *(_zeros(node, each) for each in made)])
            return either(node, given[-1], run, skip)

    if is_padded(count):
        with node.repairing("skip the padded steps", count):
            sequences = [*sequences, mask(node, [Axis(count)], [0])]
        formals.append(node.argument(sequences[-1], []))
    each_step = any_step if is_padded(count) else real_step
    if node.builder.target.lacks_scan:
        return _looped(node, formals[: len(states)], states, sequences, each_step)
    body = loop_body(node, formals, each_step)
    node.pointwise(*body.outputs)
    shapes = [y.shape if i < len(states) else (count, *y.shape) for i, y in enumerate(body.outputs)]
    results = node.sibling("Scan", len(shapes)).emit_all(
        shapes, *states, *sequences, body=body, num_scan_inputs=len(sequences)
    )
    return [y.but(dtype=z.dtype, span=z.span) for y, z in zip(results, body.outputs, strict=True)]


def loop_body(node: Node, formals: Sequence[Tensor], step: Emitter) -> Body:
    body = subgraph(node, formals, step)
    if node.builder.target.closed_loops:
        steps, read = live(body.steps, (y.name for y in body.outputs))
        own = {"", *(x.name for x in formals)}
        for each in nested(steps):
            own.update(each.outputs, (x.name for inner in each.bodies for x in inner.inputs))
        if not read <= own:
            raise Leak("the provider cannot compile a loop that reads the graph around it")
    return body


def _looped(
    node: Node,
    formals: Sequence[Tensor],
    states: Sequence[Tensor],
    sequences: Sequence[Tensor],
    step: Emitter,
) -> list[Tensor]:
    """The same Scan as a Loop over the whole bucket, whose body gathers its own rows.

    The sequences go round with the state, since OpenVINO may not find one that is captured.
    """
    count, own = sequences[0].shape[0], len(states)
    trips, yes = node.constant(at_bucket(count), INT64), node.constant(True, BOOL)
    wholes = [node.argument(x).but(span=x.span) for x in sequences]

    def with_rows(counter: Tensor, going: Tensor, *carried: Tensor) -> list[Tensor]:
        rows = [node.raw("Gather", x.axes[1:], x, counter).but(span=x.span) for x in wholes]
        return [going, *wholes, *step(*carried[len(wholes) :], *rows)]

    body = subgraph(node, [*map(node.argument, (trips, yes)), *wholes, *formals], with_rows)
    node.pointwise(*body.outputs[1:])
    made = body.outputs[1 + len(wholes) :]
    shapes = [y.shape if i < own else (count, *y.shape) for i, y in enumerate(made)]
    results = node.sibling("Loop", len(wholes) + len(made)).emit_all(
        [*(x.shape for x in wholes), *shapes], trips, yes, *sequences, *states, body=body
    )
    pairs = zip(results[len(wholes) :], made, strict=True)
    return [viewed_as(node, y.but(dtype=z.dtype, span=z.span), y.shape) for y, z in pairs]


def _zeros(node: Node, like: Tensor) -> Tensor:
    if like.dtype.kind not in "biuf":
        raise Leak(f"it collects elements of type {like.dtype}")
    if not like.rank:
        return node.constant(0, like.dtype)
    zero = numpy_helper.from_array(np.zeros(1, like.dtype))
    y = node.raw("ConstantOfShape", like.shape, input=list(like.shape), value=zero)
    return y.but(dtype=like.dtype, span=(0, 0))
