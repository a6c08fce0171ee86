"""If, Scan and Loop. Their subgraphs are analysed like any other, and see the padded tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from onnx import GraphProto, numpy_helper

from dynshape._ir.arithmetic import whole
from dynshape._ir.dependence import GLOBAL
from dynshape._ir.facts import BOOL, INT64, Axis, Leak, Tensor, hull
from dynshape._ir.node import Node
from dynshape._ir.program import Body
from dynshape._ir.registry import Trait, rule
from dynshape._ir.repairs import compact, mask, take, viewed_as, where
from dynshape._rules.standard.reshape import reshaped
from dynshape._sizes import Expr, Size, is_padded, position

_MOST_COUNTED_TRIPS = 1 << 16  # A Scan needs a stored vector of this length.
_MOST_SLIGHT_STEPS = 16

Emitter = Callable[..., Sequence[Tensor]]


def _body(node: Node, arguments: Sequence[Tensor], emit: Emitter) -> Body:
    with node.body() as steps:
        return Body(arguments, steps, [compact(node, each) for each in emit(*arguments)])


def _known(x: Tensor | None) -> Size | None:
    """The one element of `x`, if it follows from sizes."""
    return whole(x.value.item()) if x and x.value is not None else None


@rule("If", traits=Trait.POINTWISE)
def branch(
    node: Node, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Tensor]:
    def both() -> list[Tensor]:
        sides = (lambda: node.inline(then_branch)), (lambda: node.inline(else_branch))
        then, otherwise = (_body(node, [], side) for side in sides)
        if _is_slight(then) and _is_slight(otherwise):
            return _selected(node, condition, then, otherwise)
        return _either(node, condition, then, otherwise)

    for size in condition.shape:
        node.equal(size, 1)
    if (truth := _known(condition)) is None:
        return both()
    if isinstance(truth, Expr):
        before = len(node.builder.requirements)
        with suppress(Leak), node.builder.attempt():
            results = both()
            # What one side needs of the sizes would be asked of the other side's requests too.
            if any(r.relation != ">=" or r.right != 1 for r in node.builder.requirements[before:]):
                raise Leak("its branches suit different sizes")
            return results
    return node.inline(then_branch if node.decide(truth, 1, real_only=True) else else_branch)


def _paired(node: Node, then: Body, otherwise: Body) -> list[tuple[Tensor, Tensor]]:
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise Leak("the shapes of its results depend on the branch taken")
    node.pointwise(*then.outputs)  # The nodes of the branches speak for themselves.
    return pairs


def _is_slight(body: Body) -> bool:
    """Whether a branch is cheap, and cannot fail, if it runs when it is not taken."""
    return len(body.steps) <= _MOST_SLIGHT_STEPS and all(
        Trait.INFALLIBLE in step.traits for step in body.steps
    )


def _selected(node: Node, condition: Tensor, then: Body, otherwise: Body) -> list[Tensor]:
    """Run both branches and pick, since NPUs have little or no control flow."""
    pairs = _paired(node, then, otherwise)
    for step in (*then.steps, *otherwise.steps):
        node.builder.add(step)
    condition = reshaped(node, condition, [])
    return [where(node, condition, a, b) for a, b in pairs]


def _either(node: Node, condition: Tensor, then: Body, otherwise: Body) -> list[Tensor]:
    pairs = _paired(node, then, otherwise)
    results = node.sibling("If", len(pairs)).emit_all(
        [a.shape for a, _ in pairs], condition, then_branch=then, else_branch=otherwise
    )
    return [
        y.but(dtype=a.dtype, span=hull(a.span, b.span))
        for y, (a, b) in zip(results, pairs, strict=True)
    ]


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
        x = _moved(node, x, x.axis(scan_input_axes[index]) if scan_input_axes else 0, 0)
        backwards = scan_input_directions and scan_input_directions[index]
        sequences[index] = _reversed(node, x) if backwards else x
    results = _scanned(node, states, sequences, lambda *given: node.inline(body, given))
    for index, y in enumerate(results[len(states) :]):
        y = _reversed(node, y) if scan_output_directions and scan_output_directions[index] else y
        axis = y.axis(scan_output_axes[index]) if scan_output_axes else 0
        results[len(states) + index] = _moved(node, y, 0, axis)
    return results


def _moved(node: Node, x: Tensor, source: int, target: int) -> Tensor:
    order = [axis for axis in range(x.rank) if axis != source]
    order.insert(target, source)
    return x if source == target else node.op("Transpose", x, perm=order)


def _reversed(node: Node, x: Tensor) -> Tensor:
    return take(node, x, 0, x.shape[0] - 1 - position(), x.shape[0])


def _scanned(
    node: Node, states: Sequence[Tensor], sequences: Sequence[Tensor], step: Emitter
) -> list[Tensor]:
    """A forward Scan along axis 0. Padded steps are skipped, since they might fail."""
    count = sequences[0].shape[0]
    for x in sequences[1:]:
        count = node.equal(count, x.shape[0])
    node.depends(GLOBAL, count)
    arguments = [node.argument(x) for x in states]
    arguments += [node.argument(x, x.axes[1:]).but(span=x.span) for x in sequences]

    def real_step(*given: Tensor) -> list[Tensor]:
        results = list(step(*given))
        for index, old in enumerate(states):
            for pair in zip(old.shape, results[index].shape, strict=True):
                node.equal(*pair)
            results[index] = compact(node, results[index]).but(axes=arguments[index].axes)
        return results

    def any_step(*given: Tensor) -> list[Tensor]:
        run = _body(node, [], lambda: real_step(*given[:-1]))
        kept, made = given[: len(states)], run.outputs[len(states) :]
        with node.repairing("skip the padded steps", count):
            skip = _body(node, [], lambda: [*kept, *(_zeros(node, each) for each in made)])
            return _either(node, given[-1], run, skip)

    if is_padded(count):
        with node.repairing("skip the padded steps", count):
            sequences = [*sequences, mask(node, [Axis(count)], [0])]
        arguments.append(node.argument(sequences[-1], []))
    body = _body(node, arguments, any_step if is_padded(count) else real_step)
    node.pointwise(*body.outputs)
    shapes = [y.shape if i < len(states) else (count, *y.shape) for i, y in enumerate(body.outputs)]
    results = node.sibling("Scan", len(shapes)).emit_all(
        shapes, *states, *sequences, body=body, num_scan_inputs=len(sequences)
    )
    return [y.but(dtype=z.dtype, span=z.span) for y, z in zip(results, body.outputs, strict=True)]


def _zeros(node: Node, like: Tensor) -> Tensor:
    if like.dtype.kind not in "biuf":
        raise Leak(f"it collects elements of type {like.dtype}")
    if not like.rank:
        return node.constant(0, like.dtype)
    zero = numpy_helper.from_array(np.zeros(1, like.dtype))
    y = node.raw("ConstantOfShape", like.shape, input=list(like.shape), value=zero)
    return y.but(dtype=like.dtype, span=(0, 0))


@rule("Loop", since=11, traits=Trait.POINTWISE)
def loop(
    node: Node,
    trips: Tensor | None = None,
    condition: Tensor | None = None,
    *states: Tensor,
    body: GraphProto,
) -> list[Tensor]:
    # onnxruntime gives the body its counter and its condition in the rank that it declares.
    ones = [[1] * len(value.type.tensor_type.shape.dim) for value in body.input[:2]]

    def step(counter: Tensor, going: Tensor, *carried: Tensor) -> list[Tensor]:
        results = node.inline(body, [counter.but(span=(0, np.iinfo(INT64).max)), going, *carried])
        if any(old.shape != new.shape for old, new in zip(states, results[1:], strict=False)):
            raise Leak("its state changes shape")
        return results

    def counted_step(*given: Tensor) -> list[Tensor]:
        going, *results = step(given[-1], node.constant(np.ones(ones[1]), BOOL), *given[:-1])
        if _known(going) != 1:
            raise Leak("it may stop early")
        return results

    count = _known(trips)
    bounded = isinstance(count, Expr) or (count is not None and count <= _MOST_COUNTED_TRIPS)
    if count is not None and bounded and (not condition or _known(condition) == 1):
        # ONNX infers no shape for the results of a Loop, but it does for a Scan.
        with suppress(Leak), node.builder.attempt():
            node.require(count, ">=", 1)
            counters = node.builder.vector(position(), [*map(Axis, (count, *ones[0]))], INT64)
            return _scanned(node, states, [counters], counted_step)
    if len(body.output) > len(states) + 1:
        raise Leak("the number of its steps is only known at run time")
    for size in (size for each in (trips, condition) if each for size in each.shape):
        node.equal(size, 1)
    likes = node.constant(np.zeros(ones[0]), INT64), node.constant(np.ones(ones[1]), BOOL), *states
    repeated = _body(node, [node.argument(each) for each in likes], step)
    results = node.sibling("Loop", len(states)).emit_all(
        [x.shape for x in states], trips, condition, *states, body=repeated
    )
    pairs = zip(results, states, strict=True)
    return [viewed_as(node, y.but(dtype=x.dtype), x.shape) for y, x in pairs]
