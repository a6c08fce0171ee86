"""If. Subgraphs are analysed like any other graph, and see the padded tensors."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

from onnx import GraphProto

from dynshape._compile.ir.arithmetic import whole
from dynshape._compile.ir.facts import INT64, Items, Leak, Tensor, UnreliableShape, hull
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Body
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import compact, where
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._sizes import Expr, Size

_MOST_SLIGHT_STEPS = 16

Emitter = Callable[..., Sequence[Tensor]]


def subgraph(node: Node, arguments: Sequence[Tensor], emit: Emitter) -> Body:
    with node.body() as steps:
        results = emit(*arguments)
        if any(isinstance(each, Items) for each in results):
            raise Leak("one of its subgraphs returns a sequence")
        return Body(arguments, steps, [compact(node, each) for each in results])


def known(x: Tensor | None) -> Size | None:
    """The one element of `x`, if it follows from sizes."""
    return whole(x.value.item()) if x and x.value is not None and x.value.size == 1 else None


@rule("If", traits=Trait.POINTWISE)
def branch(
    node: Node, condition: Tensor, *, then_branch: GraphProto, else_branch: GraphProto
) -> list[Tensor]:
    def both() -> list[Tensor]:
        sides = (lambda: node.inline(then_branch)), (lambda: node.inline(else_branch))
        then, otherwise = (subgraph(node, [], side) for side in sides)
        if _is_slight(then) and _is_slight(otherwise):
            return _selected(node, condition, then, otherwise)
        return either(node, condition, then, otherwise)

    for size in condition.shape:
        node.equal(size, 1)
    if (truth := known(condition)) is None:
        return both()
    # A nested If is walked again when the one around it falls back, so a failure is remembered.
    attempt = (node.origin, truth, *(y.name for y in (*then_branch.output, *else_branch.output)))
    if isinstance(truth, Expr) and attempt not in node.builder.failed:
        before = len(node.builder.requirements)
        with suppress(Leak), node.builder.attempt():
            results = both()
            # In one graph, the requirements of one side would apply to the other side's requests
            # too.
            if any(r.relation != ">=" or r.right != 1 for r in node.builder.requirements[before:]):
                raise Leak("its branches suit different sizes")
            return results
        node.builder.failed.add(attempt)
    assumed, before = node.builder.requirements, len(node.builder.requirements)
    taken = then_branch if node.decide(truth, 1, real_only=True) else else_branch
    assumed[before:] = [replace(each, picks_branch=True) for each in assumed[before:]]
    return node.inline(taken)


def _paired(node: Node, then: Body, otherwise: Body) -> list[tuple[Tensor, Tensor]]:
    pairs = list(zip(then.outputs, otherwise.outputs, strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        kind = UnreliableShape if node.opset < 11 else Leak  # ONNX refuses that once it sees it.
        raise kind("the shapes of its results depend on the branch taken")
    node.pointwise(*then.outputs)  # The nodes of the branches make their own claims.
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
    return [
        node.op("Where", condition, a, b)  # It keeps a value that follows from sizes.
        if a.dtype == INT64 and a.value is not None and b.value is not None
        else where(node, condition, a, b)
        for a, b in pairs
    ]


def either(node: Node, condition: Tensor, then: Body, otherwise: Body) -> list[Tensor]:
    pairs = _paired(node, then, otherwise)
    results = node.sibling("If", len(pairs)).emit_all(
        [a.shape for a, _ in pairs], condition, then_branch=then, else_branch=otherwise
    )
    return [
        y.but(dtype=a.dtype, span=hull(a.span, b.span))
        for y, (a, b) in zip(results, pairs, strict=True)
    ]
