"""Describing an analysis to the user: the warning of a fallback, and the text in a dump."""

from collections.abc import Mapping
from typing import Any

from dynshape._compile.passes import Analysis, Host, Static, Tensor
from dynshape._plan.case import Notice
from dynshape._plan.stage import Kept
from dynshape._plan.values import SizeTensor
from dynshape._sizes import Point, Scalar, at_bucket, spell, spell_with_buckets


def fallback_notice(analysis: Analysis) -> Notice | None:
    """Why some dims are not simply padded in one exact graph."""
    declared = analysis.signature.dims
    leaks = [(f.origin, f.reason, f.dims) for f in analysis.leaks]
    if analysis.plain:
        leaks += [
            (origin, f"exact padding would {r.action}", r.dims) for origin, r in analysis.repairs
        ]
    if not leaks:
        return None
    origin, reason, reached = next(
        (leak for leak in leaks if not leak[2].isdisjoint(declared)), leaks[0]
    )
    dims = [name for name in declared if any(name in each for _, _, each in leaks)] or declared
    others = len({leak[0] for leak in leaks}) - 1
    cause = f"Padding {' and '.join(dims)} would change the result of {origin}: {reason}."
    if not reached:
        cause = f"One static graph cannot hold {origin}: {reason}."
    cause += f" It also affects {others} more; `dynshape explain` lists them." if others else ""
    if analysis.plain:
        effect = "With padding='plain', answers may differ from the model's."
        return Notice(cause, effect, "The default, padding='exact', keeps them the same.")
    effect = "Answers stay exact, but each new size takes a compile."
    if hosts := sum(stage.node_count for stage in analysis.stages if isinstance(stage, Host)):
        effect = f"The model is split: the CPU runs {hosts} of its nodes unpadded."
    remedy = (
        f"To compile the whole at each size, give {' and '.join(dims)} the value 'exact' in dims."
    )
    return Notice(cause, effect, remedy)


def dispute(analysis: Analysis) -> str | None:
    """Why no static graph can be trusted, not even at a request's own size."""
    for stage in analysis.statics:
        if node := stage.program.unreliable:
            return (
                f"With static sizes, onnxruntime may get other values or a wrong shape for {node}."
            )
    return None


def describe_stage(analysis: Analysis, stage: Static, bucket: Mapping[str, int]) -> dict[str, Any]:
    """How to use one static graph: what to feed it, and which part of its outputs is real."""
    padded = [name for name in analysis.free if analysis.is_padded(name)]

    def written(size: Scalar) -> Any:
        return size if isinstance(size, int | float) else spell_with_buckets(size, padded)

    def real_shapes(facts: Mapping[str, Any]) -> dict[str, list[Any]]:
        return {n: [*map(written, x.shape)] for n, x in facts.items() if isinstance(x, Tensor)}

    def size_input(formula: SizeTensor) -> dict[str, Any]:
        shape = [Point(bucket)(at_bucket(size)) for size in formula.shape]
        form: dict[str, Any] = {"dtype": formula.dtype.name, "shape": shape}
        if formula.along is None:
            return form | {"elements": [*map(written, formula.elements)]}
        return form | {"element_at_i": written(formula.along)}

    return {
        "sizes": dict(bucket),
        "follows": {n: spell(s) for n, s in analysis.sizes.items() if n not in analysis.free},
        "real_inputs": real_shapes(stage.inputs),
        "size_inputs": {formula.name: size_input(formula) for formula in stage.program.size_inputs},
        "real_outputs": real_shapes(stage.program.outputs if stage.kept else stage.outputs),
        **(_describe_state(stage.kept) if stage.kept else {}),
        "requirements": list(
            dict.fromkeys(
                f"{written(r.left)} {r.relation} {written(r.right)}" for r in stage.requirements
            )
        ),
        "repairs": [
            {
                "node": origin.name,
                "op": origin.op,
                "repair": repair.action,
                "dims": sorted(repair.dims),
            }
            for origin, repair in stage.program.repairs
        ],
    }


def _describe_state(kept: Kept) -> dict[str, Any]:
    grown = {each.source: each for each in kept.updates.values() if each.axis is not None}
    return {
        "append": {each.new: {"to": name, "axis": each.axis} for name, each in grown.items()},
        "unchanged": [name for name in kept.inputs if name not in grown],
        "must_be_zero": list(kept.must_be_zero),
    }
