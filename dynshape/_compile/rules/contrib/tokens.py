"""Operators that compute each token from its own features: gates, and mixtures of experts."""

from collections.abc import Sequence
from typing import Any

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import Leak, Tensor
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import MICROSOFT, Trait, rule
from dynshape._compile.ir.repairs import compact, filled
from dynshape._compile.rules.standard.reshape import reshaped
from dynshape._sizes import is_padded, product

ROWWISE = Trait.POINTWISE | Trait.FACTORED  # Each rule then names the axes that it mixes.


def fixed(node: Node, *weights: Tensor | None) -> None:
    """Raise `Leak` if one of these weights is padded."""
    sizes = [size for each in weights if each for size in each.shape]
    node.depends(GLOBAL, *sizes)
    if any(map(is_padded, sizes)):
        raise Leak("its weights are padded", *sizes)


def by_tokens(*ops: str, tokens: Sequence[int]) -> None:
    """Enrol operators whose results have the shape of their first input.

    The inputs at `tokens` have its axes too, but for the last. The others are weights.
    """

    @rule(*ops, domain=MICROSOFT)
    def apply(node: Node, *inputs: Tensor | None, **attributes: Any) -> list[Tensor]:
        return _each_token(node, inputs, tokens)


def _each_token(node: Node, inputs: Sequence[Tensor | None], tokens: Sequence[int]) -> list[Tensor]:
    fixed(node, *(x for index, x in enumerate(inputs) if index not in tokens))
    own = [x for index, x in enumerate(inputs) if x and index in tokens]
    for x in own:
        if x.axes[-1].padded:
            raise Leak("its features are padded", x.shape[-1])
        node.across(x, [-1])
        for pair in zip(x.shape[:-1], own[0].shape[:-1], strict=True):
            node.equal(*pair)
    return node.emit_all([own[0].axes] * len(node.wanted), *inputs)


by_tokens("GatedAdd", tokens=[0, 1, 2])
by_tokens("GatedRMSNorm", tokens=[0, 2])
by_tokens("LinearAttentionGate", tokens=[0, 3])
by_tokens("ScaledSiLU", tokens=[0])

_ROUTED = (0, 1, 14)  # The tokens, each one's scores for the experts, and their weights.


@rule("MoE", "QMoE", domain=MICROSOFT, traits=Trait.HEAVY | Trait.ROUNDS_TOGETHER)
def mixture_of_experts(node: Node, x: Tensor, *rest: Tensor | None, **attributes: Any) -> Tensor:
    """Scores that are NaN would choose no expert, so the padding holds zeros."""
    node.across(x, [-1])
    flat = node.op("Reshape", x, shape=[product(x.shape[:-1]), x.shape[-1]])
    inputs = [each and filled(node, compact(node, each), 0) for each in (flat, *rest)]
    return reshaped(node, _each_token(node, inputs, _ROUTED)[0], x.shape)
