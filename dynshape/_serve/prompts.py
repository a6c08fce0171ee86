"""A prompt above the largest bucket. It runs in pieces if that is exact, and else whole."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dynshape._errors import ShapeError
from dynshape._plan import Case, Plan, Shapes
from dynshape._plan.pieces import LARGEST_QUERY, Choices, Objection, Proof, Refusal, checked_pieces
from dynshape._plan.signature import Dims
from dynshape._plan.state import State
from dynshape._plan.windows import Whole
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._serve.branches import Branches
from dynshape._serve.cases import CaseRouter, Trimmed
from dynshape._serve.cell import Cell
from dynshape._serve.feeds import checked
from dynshape._serve.guards import Detour
from dynshape._serve.pool import FaultyGraph
from dynshape._serve.resources import Resources
from dynshape._serve.work import DirectRoute, Feeds, Route, Work
from dynshape._signals import unless_signalled
from dynshape._sizes import Point


class Prompts:
    """Finds long prompts.

    It comes before `Branches`, since a prompt's pieces may take two branches.
    """

    def __init__(self, resources: Resources, plan: Plan, branches: Branches) -> None:
        self.resources, self.plan, self.branches = resources, plan, branches
        self._dims = list(plan.cases[plan.state.case].proofs) if plan.state else []

    def route(self, feeds: Feeds, shapes: Shapes) -> Route | None:
        """None unless the request has more new tokens than one graph takes."""
        state = self.plan.state
        for dim in self._dims:
            assert state
            name, axis = state.token_dims[dim]
            if feeds[name].shape[axis] > 1:
                case = self.plan.cases[state.case]
                if len(_lengths(case, state, dim, state.sizes(shapes))) > 1:
                    return LongPrompt(self, state, dim)
        return None


@dataclass(frozen=True, slots=True)
class LongPrompt(Route):
    """Finds the branch that the whole prompt takes, and the case that covers it."""

    prompts: Prompts
    state: State
    dim: str

    def work(self, names: list[str], feeds: Feeds, options: Any) -> Work[list[Any]]:
        router = self.prompts.branches.taken_by(feeds)
        read, shapes = _read_by(router, feeds)
        first = router.first
        if self.dim not in first.proofs:  # This branch has no such limit.
            return (yield from router.route(read, shapes).work(names, read, options))
        route: Route = InPieces(self.prompts, self.state, self.dim, router)
        sizes = first.signature.sizes(shapes)
        if sizes and (room := first.spare_room) and (used := room.used(sizes)) is not None:
            route = Trimmed(room, used, sizes[room.cache], route)
        return (yield from route.work(names, feeds, options))


@dataclass(frozen=True, slots=True)
class InPieces(DirectRoute):
    """Runs a long prompt in pieces. As a whole, the prompt takes the branch of `router`."""

    prompts: Prompts
    state: State
    dim: str
    router: CaseRouter

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        state, router, first = self.state, self.router, self.router.first
        read, shapes = _read_by(router, feeds)
        sizes = state.sizes({name: getattr(x, "shape", None) for name, x in feeds.items()})
        for name in first.excess(sizes):
            if name not in first.free:  # Refuse an overlong context now, and not at the last piece.
                raise first.overflow(name, sizes[name])
        try:
            return self._in_pieces(router.case_of_prompt(shapes), names, feeds, sizes, options)
        except Objection as objection:
            reason, has_failed = str(objection), objection.__cause__ is not None
        count, most = sizes[self.dim], first.maxima[self.dim].size
        if has_failed or first.broken(sizes | (first.signature.sizes(shapes) or {})):
            router.ask_model(read, shapes, self._misfit(sizes) or reason)
        with suppress(ShapeError):  # Tiles also give the whole request's answer, if it has any.
            if not any(isinstance(each.along.get(self.dim), Whole) for each in first.statics):
                return router.route(read, shapes).run(names, read, options)
        cause = (
            f"{self.dim} is {count}, over its largest bucket, {most}, and in pieces the answer "
            f"might differ: {reason}."
        )
        remedy = "Add a bucket that holds the whole prompt, or pass overflow='grow'."
        return router.to_cpu(reason, cause, remedy).run(names, read, options)

    def _in_pieces(
        self, case: Case, names: list[str], feeds: Feeds, sizes: Mapping[str, int], options: Any
    ) -> list[Any]:
        """Run the pieces. Raises `Objection`, before or after, if their answer might differ."""
        state, plan = self.state, self.prompts.plan
        proof = case.proofs.get(self.dim, Refusal("its sizes take a branch that has no proof"))
        if isinstance(proof, Refusal):
            raise Objection(proof.reason)
        if not feeds.keys() <= plan.signature.inputs.keys():
            raise Objection("the request replaces an initializer")
        step = plan.cases[state.case] if proof.opening else case
        asked = list(dict.fromkeys([*names, *state.outputs]))
        lengths = _lengths(step, state, self.dim, sizes)
        pieces = checked_pieces(proof, asked, feeds, lengths, self._on_host)
        later = self.prompts.branches.router_of(step) if proof.opening else self.router
        carried = {**feeds, **{name: Cell.of(feeds[name]) for name in state.tensors}}
        given = dict(carried)
        joined: dict[str, list[Any]] = {n: [] for n in names if proof.joins[n].axis is not None}
        queries = [0.0]
        for piece in pieces:
            router = later if piece.start else self.router
            read, shapes = _read_by(router, carried | piece.cut(feeds))
            reports = bool(proof.queries) and piece is not pieces[-1]
            if proof.choices or reports:
                own = step if piece.start else case
                if reports and not _reports_queries(own, self.dim, piece.stop - piece.start):
                    raise Objection("no graph reports its queries, which may outweigh the mask")
                wanted = [*asked, LARGEST_QUERY] if reports else asked
                outputs = _in_its_graph(router, own, proof, sizes, wanted, read, options)
                queries += [outputs.pop().item()] if reports else []
            else:
                outputs = router.route(read, shapes).run(asked, read, options)
            results = dict(zip(asked, outputs, strict=True))
            for output, name in state.outputs.items():
                if not state.is_unchanged(name, carried[name].shape, results[output].shape):
                    carried[name] = Cell.of(results[output])
                elif carried[name] is not given[name]:
                    results[output] = carried[name]  # An earlier piece has computed it.
            for name, parts in joined.items():
                parts.append(results[name])
        results |= {n: np.concatenate(parts, proof.joins[n].axis) for n, parts in joined.items()}
        _require_finite(proof, carried, [results[name] for name in names])
        most = float(np.max(queries))
        if any(proof.may_outweigh_mask(n, np.asarray(carried[n]), most) for n in proof.keys):
            raise Objection("its queries and keys are so large that a score may outweigh the mask")
        for output, name in state.outputs.items():
            if isinstance(results[output], Cell) and not isinstance(feeds[name], Cell):
                results[output] = results[output].copy() if output in names else None
        return [results[name] for name in names]

    def _on_host(self, key: str, names: list[str], feeds: dict[str, Any]) -> list[Any]:
        run = self.prompts.resources.source.on_cpu(key)
        assert run, "A source has the host graphs of its own plan."
        try:
            return run(names, feeds, quietly())
        except unless_signalled(*RUN_ERRORS) as error:
            raise Objection("its masks or positions cannot be computed for a piece") from error

    def _misfit(self, sizes: Mapping[str, int]) -> str | None:
        """Looks for the likeliest mistake: a mask that leaves out the cache or the new tokens."""
        count, state = sizes[self.dim], self.state
        for each, _, name in state.signature.axes():
            is_context = name not in state.free and state.size(name) != state.size(self.dim)
            if is_context and each.name in state.fed and sizes[name] < count:
                return f"{each.name} is too short for {count} new positions"
        return None


def _reports_queries(case: Case, dim: str, count: int) -> bool:
    """Whether the graph for this many tokens returns `LARGEST_QUERY`."""
    is_one_graph = len(case.stages) == len(case.statics) == 1 and not case.unreliable
    proof, most = case.proofs.get(dim), case.maxima[dim].size
    return is_one_graph and isinstance(proof, Proof) and proof.reports_queries(count, most)


def _in_its_graph(
    router: CaseRouter,
    case: Case,
    proof: Proof,
    whole: Mapping[str, int],
    names: list[str],
    feeds: Feeds,
    options: Any,
) -> list[Any]:
    """Run one piece with the tables that the `whole` prompt chooses. It may ask for its queries.

    Only the graph of `case` will do. On any other route the model would choose by the piece's own
    sizes, and report nothing.
    """
    (stage,), point, choices = case.stages, Point(whole), proof.choices or Choices((), ())
    chosen = {x.name: x.evaluate(point) for x in stage.size_inputs if x.name in choices.size_inputs}
    sizes = case.signature.sizes({name: x.shape for name, x in feeds.items()})
    assumed = [each for each in case.requirements if each.condition not in choices.decided]
    is_unfit = case.unreliable or (sizes and proof.choices and case.excess(sizes))
    if not sizes or is_unfit or Dims(case.signature, case.sizes, assumed).broken(sizes):
        raise Objection("a piece of it does not fit the graph that the whole chooses")
    graphs = router.stage(case, stage)
    try:
        route = graphs.with_size_inputs(sizes, chosen) if proof.choices else graphs.route(sizes)
        return route.run(names, feeds, options)
    except (Detour, FaultyGraph):
        raise Objection("a piece of it would have to leave its graph") from None


def _read_by(router: CaseRouter, feeds: Feeds) -> tuple[dict[str, Any], Shapes]:
    """The inputs that a branch reads, and their shapes."""
    signature = router.first.signature
    read = [name for name in (*signature.inputs, *signature.overridable) if name in feeds]
    return checked(signature, {name: feeds[name] for name in read})


def _require_finite(proof: Proof, state: Feeds, results: Sequence[Any]) -> None:
    """Raise `Objection` if the state is not finite, or a result has a NaN.

    In the whole prompt, a later token's NaN reaches earlier tokens, since 0 times NaN is NaN. In
    pieces it does not, so the answers would differ.
    """
    cells = [state[name] for name in proof.state if state[name].dtype.kind == "f"]
    arrays = [y for y in results if isinstance(y, np.ndarray) and y.dtype.kind == "f" and y.size]
    if proof.pasts and (
        not all(x.is_finite for x in cells) or any(np.isnan(y.max()) for y in arrays)
    ):
        raise Objection("it makes a NaN or an infinity")


def _lengths(case: Case, state: State, dim: str, sizes: Mapping[str, int]) -> list[int]:
    """The lengths of the pieces. Each is as long as a bucket allows, given the cache before it."""
    combinations = [c for stage in case.statics for c in stage.combinations if dim in c]
    sizes, lengths = dict(sizes), []
    left = sizes.pop(dim)
    while left:
        holding = (c for c in combinations if all(sizes.get(n, 0) <= c[n] for n in c))
        most = max((c[dim] for c in holding), default=case.maxima[dim].size)
        lengths.append(length := min(left, most))
        left -= length
        sizes |= {name: sizes[name] + length for name in state.cache_dims & sizes.keys()}
    return lengths
