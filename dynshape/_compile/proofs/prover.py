"""How each tensor of a piece relates to the same tensor of the whole prompt.

The proof goes node by node. A node that is pointwise along the tokens and the cache turns slices
into slices. One that relates positions needs a rule, in `attention.py` or `backward.py`. What the
host can compute cheaply needs no proof: it is checked, for each request, where a node that the host
does not run reads it.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto

from onnx import NodeProto

from dynshape._compile.ir.facts import Tensor, scalars
from dynshape._compile.ir.inference import reads
from dynshape._compile.ir.registry import is_random
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.proofs.flow import Flow, Unproven, kind_of
from dynshape._compile.proofs.host import HostGraphBuilder
from dynshape._plan.pieces import Check, Test
from dynshape._sizes import Size, Variable, all_dims, atom_of, dim, substitute, terms, variables


class PieceRelation(Enum):
    SAME = auto()  # Every piece has the whole's tensor.
    SLICE = auto()  # A piece has its own tokens of it, and the context up to its end.
    LAST = auto()  # The last piece has the whole's tensor.
    HOST = auto()  # The host can compute it, and nothing else is known.
    CARRIED = auto()  # It follows from the state alone, which only a rule can take up.
    UNKNOWN = auto()


SAME, SLICE, LAST, HOST, CARRIED, UNKNOWN = PieceRelation


@dataclass(frozen=True)
class Known:
    relation: PieceRelation
    checks: frozenset[int] = frozenset()  # The numbers of the checks that it depends on.
    reason: str = ""  # Why it is unknown.


class Prover:
    """Finds the relation of each tensor. `told` are tables that pieces take as the whole does."""

    def __init__(self, flow: Flow, tokens: str, told: Collection[str]) -> None:
        self.flow, self.host = flow, HostGraphBuilder(flow, told)
        self.computable, self._told = self.host.computable, told
        self.token_dim, self.tokens = tokens, dim(tokens)
        self.pasts = _growing_dims(flow, self.tokens)
        self.contexts = [dim(name) + self.tokens for name in self.pasts]
        self.checks: dict[Check, int] = {}
        self.known = dict.fromkeys(flow.graph.constants, Known(SAME))
        self._dims = {tokens, *self.pasts}
        self._used: set[int] = set()  # The checks that the current node depends on.
        for name in flow.signature.inputs:
            self.known[name] = Known(CARRIED if name in flow.state else self._of_input(name))
        for node in flow.graph.nodes:
            self._visit(node)

    # What rules may ask.

    def need(self, *names: str) -> None:
        """Require that these tensors are slices of the whole's, by proof or by a check."""
        for name in filter(None, names):
            if self.known[name].relation is HOST and self.has_slices(name):
                shape = [
                    n for axis in self.flow.tensor(name).axes for n in axis.factors or [axis.size]
                ]
                reason = f"in a piece, {name!r} would not be what it is in the whole prompt"
                self.check("sliced", self.host.shared(name), reason, shape)
            else:
                self._rest_on(name, SAME, SLICE)

    def need_tokens(self, name: str, axis: int) -> None:
        """Like `need`, for a tensor that has the tokens along this axis, and along no other."""
        x = self.flow.tensor(name)
        self.need(name)
        is_alone = self.token_axes(name) == [x.axis(axis)] and not self.context_axes(name)
        if not is_alone or x.shape[axis] != self.tokens:
            raise Unproven

    def need_same(self, *names: str) -> None:
        """Like `need`, for weights and tables."""
        for name in filter(None, names):
            if not self._dims.isdisjoint(all_dims(self.flow.tensor(name).shape)):
                raise Unproven(f"{name!r} has a size that depends on the length")
            self.need(name)

    def need_in_last(self, name: str) -> None:
        """Require that the last piece has the whole's tensor, by proof or by a check."""
        if self.known[name].relation is HOST:
            reason = f"in the last piece, {name!r} would not be what it is in the whole prompt"
            self.check("last", self.host.shared(name), reason)
        elif self.known[name].relation is SLICE and self.token_axes(name):
            raise Unproven
        else:
            self._rest_on(name, SAME, SLICE, LAST)

    def check(
        self,
        test: Test,
        tensor: str,
        why: str,
        shape: Iterable[Size] = (),
        axes: Iterable[int] = (),
    ) -> None:
        """Make the current node depend on a test of a tensor of the host graph."""
        check = Check(test, tensor, tuple(shape), tuple(axes), why)
        self._used.add(self.checks.setdefault(check, len(self.checks)))

    def carry(self, before: str, after: str) -> None:
        """Require that each piece reads as `before` what the previous one made as `after`."""
        if not (before and after) or self.flow.next_value(before) != self.flow.unviewed(after):
            raise Unproven("does not carry its state on to the next step in a way that is known")

    def computed(self, name: str) -> str:
        """The name in the host graph of a tensor that the host has to see."""
        if name not in self.computable:
            raise Unproven(f"takes {name!r} from the state")
        return self.host.shared(name)

    def token_axes(self, name: str) -> list[int]:
        """The axes along which a piece has only its own share."""
        return [i for i, n in enumerate(self.flow.tensor(name).shape) if self._spans(n) == "tokens"]

    def context_axes(self, name: str) -> list[int]:
        return [
            i for i, n in enumerate(self.flow.tensor(name).shape) if self._spans(n) == "context"
        ]

    def has_slices(self, name: str) -> bool:
        """Whether the shape of a tensor says which part of the whole's belongs to a piece."""
        x = self.flow.facts[name]
        if type(x) is not Tensor or not self.flow.has_input_dims(x.shape):
            return False
        factors = [axis.factors or [axis.size] for axis in x.axes]
        # An axis that joins the tokens with the context would pass for one of the context alone.
        is_mixed = any({*map(self._spans, own)} >= {"tokens", "context"} for own in factors)
        return not is_mixed and all(self._is_regular(n) for own in factors for n in own)

    def conclude(self, name: str) -> tuple[int | None, frozenset[int]]:
        """The axis along which an output's pieces are joined, and the checks that this needs."""
        self._used = set()
        relation, axes = self.known[name].relation, []
        if relation in (SLICE, HOST) and self.has_slices(name):
            axes = self.token_axes(name)
        if not axes:
            if relation not in (HOST, SAME, SLICE, LAST):
                raise Unproven(f"the output {name!r} depends on the length or on all of the prompt")
            self.need_in_last(name)
            return None, frozenset(self._used)
        along = self.flow.tensor(name).axes[axes[0]]
        if len(axes) > 1 or self.context_axes(name) or along.factors or len(terms(along.size)) > 1:
            raise Unproven(f"the pieces of the output {name!r} do not add up to all of it")
        self.need(name)
        return axes[0], frozenset(self._used)

    # The walk.

    def _of_input(self, name: str) -> PieceRelation:
        if self._dims.isdisjoint(all_dims(self.flow.tensor(name).shape)):
            return SAME
        if name in self.flow.pairs or not self.has_slices(name):
            raise Unproven(f"the input {name} has a shape that cannot be cut")
        return SLICE

    def _visit(self, node: NodeProto) -> None:
        if not (outputs := [name for name in node.output if name]):
            return
        try:
            relations = self._relations(node, outputs)
            known = [Known(each, frozenset(self._used)) for each in relations]
        except Unproven as fault:
            unknown = (self.known[n].reason for n in reads(node) if self.known[n].reason)
            why = str(fault) or "relates positions in a way that may look ahead"
            known = [Known(UNKNOWN, reason=next(unknown, f"{origin_of(node)} {why}"))] * len(
                outputs
            )
        for name, each in zip(outputs, known, strict=True):
            if self.flow.value(name) is not None:
                is_same = self._dims.isdisjoint(all_dims(scalars(self.flow.facts[name])))
                each = Known(SAME if is_same else HOST)
            elif each.relation is UNKNOWN and name in self.computable:
                each = Known(HOST)
            self.known[name] = each

    def _relations(self, node: NodeProto, outputs: list[str]) -> list[PieceRelation]:
        self._used = set()
        flow, given = self.flow, {self.known[name].relation for name in reads(node)}
        if is_random(node, flow.facts):
            raise Unproven("draws random numbers")
        if outputs[0] in self._told:
            return [SAME] * len(outputs)
        if given <= {SAME, CARRIED}:
            return [CARRIED if CARRIED in given else SAME] * len(outputs)
        is_pointwise = flow.is_pointwise(node, self._dims) and all(map(self.has_slices, outputs))
        operands = flow.operands(node)
        relations = {self.known[name].relation for name in operands}
        # Put a check off while the host can compute the result, since a check of a later tensor
        # passes more often.
        if self.computable.get(outputs[0]) and not (is_pointwise and relations <= {SAME, SLICE}):
            return [HOST] * len(outputs)
        if is_pointwise and relations <= {SAME, SLICE, HOST}:
            self.need(*operands)
            return [SLICE] * len(outputs)
        fault = Unproven()
        if own_rule := _rules.get(kind_of(node)):
            try:
                return self._by_rule(own_rule, node)
            except Unproven as own:
                fault, self._used = own, set()
        if outputs[0] in self.computable:
            return [HOST] * len(outputs)
        try:
            for name in reads(node):
                self.need_in_last(name)
        except Unproven:
            raise fault from None
        return [LAST] * len(outputs)

    def _by_rule(self, rule: "ProofRule", node: NodeProto) -> list[PieceRelation]:
        relations = rule(self, node)
        if any(node.output[len(relations) :]):
            raise Unproven("has an output that spans the whole prompt")
        found = {name: each for name, each in zip(node.output, relations, strict=False) if name}
        if not all(self.has_slices(name) for name, each in found.items() if each is SLICE):
            raise Unproven
        return [*found.values()]

    def _rest_on(self, name: str, *relations: PieceRelation) -> None:
        known = self.known[name]
        if known.relation not in relations:
            wholly = f"reads {name!r}, which depends on the length or on all of the prompt"
            raise Unproven(known.reason or wholly)
        self._used |= known.checks

    def _spans(self, size: Size) -> str:
        own = all_dims([size]) & self._dims
        return "" if not own else "tokens" if own == {self.token_dim} else "context"

    def _is_regular(self, size: Size) -> bool:
        """Whether a size is fixed, a multiple of the tokens or context, or tokens plus a lead."""
        if not self._spans(size):
            return True
        factor = terms(size)[-1][1]
        is_multiple = any(size == factor * each for each in (self.tokens, *self.contexts))
        return is_multiple or (isinstance(lead := size - self.tokens, int) and lead > 0)


# A rule gives the relation of each output of a node, or raises `Unproven`.
ProofRule = Callable[[Prover, NodeProto], list[PieceRelation]]

_rules: dict[str, ProofRule] = {}


def rule(*kinds: str) -> Callable[[ProofRule], ProofRule]:
    def enrol(function: ProofRule) -> ProofRule:
        _rules.update(dict.fromkeys(kinds, function))
        return function

    return enrol


def _growing_dims(flow: Flow, tokens: Size) -> tuple[str, ...]:
    """The dims of the state that a step lengthens by its tokens. It must change no other."""
    shapes = {n: (flow.tensor(n).shape, flow.tensor(y).shape) for n, y in flow.state.items()}
    grown = {
        atom: before + tokens
        for old, new in shapes.values()
        for before, after in zip(old, new, strict=False)
        if isinstance(atom := atom_of(before), Variable) and after == before + tokens
    }
    for name, (old, new) in shapes.items():
        if tuple(substitute(size, grown) for size in old) != new or any(
            variables(size) & variables(tokens) for size in old
        ):
            raise Unproven(
                f"the state {name} neither keeps its shape nor grows by one position a token"
            )
    return tuple(atom.name for atom in grown)
