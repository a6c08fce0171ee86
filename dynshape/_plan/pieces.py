"""The proof that a prompt can run in pieces, and the part of it that each request must pass.

The compiler proves that every tensor of a piece is a slice of the whole prompt's, provided that
some cheap tensors, such as masks and positions, behave. A host graph computes those for the whole
prompt and for each piece, and `checked_pieces` tests them.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dynshape._plan.values import LARGEST_INPUT, Requirement, SizeTensor
from dynshape._sizes import Point, Size, Variable, all_dims, atom_of

START = "<start of the piece>"  # As a dim: how many of the prompt's tokens come before a piece.
LARGEST_QUERY = "largest_query~"  # One more output of a graph for pieces: see `Proof.queries`.

# A key has no weight if its mask lies this far below a visible key's. A smaller distance, such as
# 10,000, hides a key only while the scores are small, and no piece computes the scores in question.
_HIDING = {2: 6e4, 4: 1e29, 8: 1e29}  # By the bytes of a float.

Arrays = Mapping[str, NDArray[Any]]
ShapeFormulas = Mapping[str, tuple[Size, ...]]
Test = Literal["sliced", "last", "zero", "hidden", "causal", "cleared"]

# Runs the host graph of this key, for these outputs and inputs.
RunOnHost = Callable[[str, list[str], dict[str, Any]], Sequence[NDArray[Any]]]


@dataclass(frozen=True)
class HostGraph:
    """A small graph for the CPU. It takes some of the request's `inputs`, and `sizes`."""

    key: str
    inputs: tuple[str, ...]
    sizes: tuple[SizeTensor, ...]

    def run(self, run: RunOnHost, names: Iterable[str], feeds: Arrays, point: Point) -> Arrays:
        if not (asked := list(dict.fromkeys(names))):
            return {}
        given = {name: feeds[name] for name in self.inputs}
        given |= {each.name: each.evaluate(point) for each in self.sizes}
        return dict(zip(asked, run(self.key, asked, given), strict=True))


@dataclass(frozen=True)
class Check:
    """A test of one output of the host graph. `reason` says what its failure means.

    sliced   each piece's tensor is its slice of the whole's, which has this `shape`
    last     the last piece's tensor is the whole's
    zero     it is 0, in the whole and in each piece
    hidden   as a mask before a softmax, it hides later pieces. Its queries and keys lie along
             `axes`, which count from the back, and `shape` has their numbers
    causal   the same, for an operator that also hides later keys by itself
    cleared  as a factor, it is 0 for the keys of later pieces
    """

    test: Test
    tensor: str
    shape: tuple[Size, ...] = ()
    axes: tuple[int, ...] = ()
    reason: str = field(default="", compare=False)


@dataclass(frozen=True)
class Join:
    """How to join the pieces' results: along `axis` or, with None, by taking the last piece's."""

    axis: int | None
    checks: tuple[int, ...]  # The numbers of the checks that must pass for this output.


@dataclass(frozen=True)
class FirstBranch:
    """The branch that a prompt starts in, where its later pieces take another branch of the model.

    The first branch computes what the later one would from an empty cache, if each of the `pairs`
    is equal: an output of this `graph`, and one of the proof's. `state` has the shapes of that
    empty cache.
    """

    inputs: ShapeFormulas
    requirements: tuple[Requirement, ...]
    state: ShapeFormulas
    graph: HostGraph
    pairs: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Choices:
    """The model chooses tables by the length, as LongRoPE does, so pieces are told what to choose.

    Some `size_inputs` of their graph get the whole prompt's values, and the requirements that have
    the conditions `decided` need only hold for the whole prompt.
    """

    size_inputs: tuple[str, ...]
    decided: tuple[Size, ...]


@dataclass(frozen=True)
class Proof:
    """That a prompt can be cut along the dim `tokens`. Each piece lengthens the dims `pasts`."""

    tokens: str
    pasts: tuple[str, ...]
    inputs: ShapeFormulas
    state: tuple[str, ...]
    requirements: tuple[Requirement, ...]
    graph: HostGraph
    checks: tuple[Check, ...]
    joins: Mapping[str, Join]
    refused: Mapping[str, str]  # The other outputs, each with the reason.
    opening: FirstBranch | None = None
    choices: Choices | None = None
    is_half: bool = False  # Its state or its scores are float16, whatever they are cast to.
    keys: tuple[str, ...] = ()  # The state that holds keys which only a mask hides.
    largest_query: float = LARGEST_INPUT  # The weights and the norms may bound the queries.
    # Otherwise the graphs for several tokens return the largest magnitude in these tensors.
    queries: tuple[str, ...] = ()
    scale: float = 1.0  # The most that multiplies a score.

    def reports_queries(self, count: int, most: int) -> bool:
        """Whether the graph for `count` tokens does, if the largest graph takes `most`.

        A step of one token pays nothing for it, unless no other graph can take a piece.
        """
        return bool(self.queries) and count >= min(most, 2)

    def may_outweigh_mask(self, name: str, keys: NDArray[Any], query: float) -> bool:
        """Whether a score that no piece computes may overflow, or get past its mask.

        `query` is the largest that the pieces have reported, if the proof has `queries`.
        """
        axes = (i for i, n in enumerate(self.inputs[name]) if all_dims([n]) & {*self.pasts})
        rows = np.moveaxis(keys, next(axes, 0), -2).astype(np.promote_types(keys.dtype, "f"))
        with np.errstate(over="ignore", invalid="ignore"):
            size, gap = (np.abs(x).sum(-1).max(initial=0) for x in (rows, rows - rows[..., :1, :]))
        query = query if self.queries else self.largest_query
        mask = _HIDING[2 if self.is_half else 4]
        return not query * self.scale * max(float(size), 2 * float(gap)) < 0.99 * mask


@dataclass(frozen=True)
class Refusal:
    """Why something could not be proven."""

    reason: str


class Objection(Exception):
    """Pieces might not give the whole prompt's answer to this request."""


@dataclass(frozen=True)
class PromptPiece:
    """The tokens from `start` to `stop` of a prompt, whose dims have the sizes `whole`."""

    proof: Proof
    whole: Mapping[str, int]
    start: int
    stop: int

    @property
    def sizes(self) -> dict[str, int]:
        pasts = {name: self.whole[name] + self.start for name in self.proof.pasts}
        own = {self.proof.tokens: self.stop - self.start, START: self.start}
        return {**self.whole, **pasts, **own}

    def corner(self, shape: Sequence[Size]) -> tuple[slice, ...]:
        """Where the piece's tensor lies in the whole prompt's: at the end of the tokens so far."""
        own, so_far = Point(self.sizes), Point({**self.whole, self.proof.tokens: self.stop})
        return tuple(slice(so_far(size) - own(size), so_far(size)) for size in shape)

    def cut(self, feeds: Arrays) -> dict[str, Any]:
        """The piece's slice of each input that is not state."""
        shapes = self.proof.inputs.items()
        cuts = {name: self.corner(shape) for name, shape in shapes if name not in self.proof.state}
        return {
            name: feeds[name][corner] if corner else feeds[name] for name, corner in cuts.items()
        }


def checked_pieces(
    proof: Proof, outputs: Iterable[str], feeds: Arrays, lengths: Sequence[int], run: RunOnHost
) -> list[PromptPiece]:
    """Cut a prompt into pieces of these lengths.

    Raises `Objection` if these outputs might differ.
    """
    numbers: set[int] = set()
    for name in outputs:
        if name in proof.refused:
            raise Objection(proof.refused[name])
        numbers.update(proof.joins[name].checks)
    shapes = {name: tuple(np.shape(x)) for name, x in feeds.items()}
    if opening := proof.opening:
        first = Point(_sizes_of(opening.inputs, shapes))
        shapes |= {name: tuple(map(first, shape)) for name, shape in opening.state.items()}
    sizes = _sizes_of(proof.inputs, shapes)
    whole = PromptPiece(proof, sizes, 0, sizes[proof.tokens])
    pieces = [PromptPiece(proof, sizes, *ends) for ends in pairwise([0, *accumulate(lengths)])]
    _require(proof.requirements, whole.sizes)
    decided = proof.choices.decided if proof.choices else ()
    for each in pieces:
        _require((r for r in proof.requirements if r.condition not in decided), each.sizes)
    for each in (whole, pieces[0]) if opening else ():
        _compare_branches(each, feeds, run)
    _run_checks([proof.checks[number] for number in sorted(numbers)], whole, pieces, feeds, run)
    return pieces


def _sizes_of(inputs: ShapeFormulas, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The size of each dim. Inputs that disagree are refused, since cutting would hide that."""
    if unknown := [name for name, own in inputs.items() if len(own) != len(shapes[name])]:
        raise Objection(f"the input {unknown[0]} has another rank than the model declares")
    axes = [(n, *pair) for n, own in inputs.items() for pair in zip(own, shapes[n], strict=True)]
    sizes = {x.name: n for _, size, n in axes[::-1] if isinstance(x := atom_of(size), Variable)}
    point = Point(sizes)
    for name, size, real in axes:
        if point(size) != real:
            raise Objection(f"the input {name} has a size of {real}, where {point(size)} would fit")
    return sizes


def _require(requirements: Iterable[Requirement], sizes: Mapping[str, int]) -> None:
    point = Point(sizes)
    for each in requirements:
        if not point(each.condition):
            raise Objection(str(each))


def _compare_branches(piece: PromptPiece, feeds: Arrays, run: RunOnHost) -> None:
    proof, opening = piece.proof, piece.proof.opening
    assert opening
    cut = {**feeds, **piece.cut(feeds)}
    sizes = _sizes_of(opening.inputs, {name: np.shape(x) for name, x in cut.items()})
    _require(opening.requirements, sizes)
    first = opening.graph.run(run, (name for name, _ in opening.pairs), cut, Point(sizes))
    later = proof.graph.run(run, (name for _, name in opening.pairs), cut, Point(piece.sizes))
    for ours, theirs in opening.pairs:
        if not _are_equal(first[ours], later[theirs]):
            raise Objection(f"its branches with and without a cache disagree on {ours}")


def _run_checks(
    checks: Sequence[Check],
    whole: PromptPiece,
    pieces: Sequence[PromptPiece],
    feeds: Arrays,
    run: RunOnHost,
) -> None:
    def computed(piece: PromptPiece, tests: Sequence[str] | None = None) -> Arrays:
        names = (check.tensor for check in checks if tests is None or check.test in tests)
        return piece.proof.graph.run(run, names, piece.cut(feeds), Point(piece.sizes))

    wholes = computed(whole)
    for piece in pieces:
        own = computed(piece, ("sliced", "zero", "last"))
        for check in checks:
            if not _passes(check, piece, wholes[check.tensor], own):
                raise Objection(check.reason)


def _passes(check: Check, piece: PromptPiece, whole: NDArray[Any], own: Arrays) -> bool:
    is_last = piece.stop == piece.whole[piece.proof.tokens]
    if check.test == "zero":
        return not (whole.any() or own[check.tensor].any())
    if check.test == "last":
        return not is_last or _are_equal(own[check.tensor], whole)
    if check.test == "sliced":
        shapes = (tuple(map(Point(sizes), check.shape)) for sizes in (piece.sizes, piece.whole))
        ours, theirs = shapes
        if (own[check.tensor].size, whole.size) != (math.prod(ours), math.prod(theirs)):
            return False
        sliced = whole.reshape(theirs)[piece.corner(check.shape)]
        return _are_equal(own[check.tensor].reshape(ours), sliced)
    return is_last or _ignores_later_keys(check, piece, whole)


def _ignores_later_keys(check: Check, piece: PromptPiece, mask: NDArray[Any]) -> bool:
    mask = mask.reshape((1,) * (-min(check.axes) - mask.ndim) + mask.shape)
    mask = np.moveaxis(mask, check.axes, (-2, -1))
    count, keys = map(Point(piece.whole), check.shape)
    rows = np.broadcast_to(mask, (*mask.shape[:-2], count, keys))[..., piece.start : piece.stop, :]
    end = keys - count + piece.stop
    if check.test == "cleared":
        return not rows[..., end:].any()
    if check.test == "causal":
        seen = np.tri(piece.stop - piece.start, keys, keys - count + piece.start, bool)
        rows = np.where(seen, rows, np.finfo(rows.dtype).min)
    visible, later = (part.max(-1).astype(np.float64) for part in np.split(rows, [end], -1))
    with np.errstate(invalid="ignore", over="ignore"):
        return bool((visible - later >= _HIDING[2 if piece.proof.is_half else mask.itemsize]).all())


def _are_equal(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Equality but for the last bits of floats, since a kernel's rounding can vary by position."""
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if np.array_equal(a, b):
        return True
    if a.dtype.kind != "f":
        return False
    bits = (4 if a.itemsize > 2 else 1) * float(np.finfo(a.dtype).eps)
    return np.allclose(a, b, rtol=bits, atol=bits * min(float(np.abs(b).max()), 1))
