"""Choosing, once for each new request shape, how such requests are served."""

import math
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any

from dynshape._analysis import Shapes, Signature, Static
from dynshape._errors import UnsafePaddingError
from dynshape._plan import Plan, Policy, make_plan
from dynshape._plan.notices import dispute, fallback_notice
from dynshape._runtime import RUN_ERRORS, quietly
from dynshape._serve.buffers import Feeds
from dynshape._serve.compiler import Compiler
from dynshape._serve.feeds import FeedError, checked, describe
from dynshape._serve.routes import Chunks, Pipeline, Route

_MOST_PLANS = 32
_REJECTIONS: tuple[type[Exception], ...] = (*RUN_ERRORS, RuntimeError)


class Router:
    """The first plan serves ordinary requests. One that breaks its assumptions, but that the model
    accepts, gets a plan of its own kind or, failing that, a compile at its exact size.
    """

    def __init__(self, compiler: Compiler, signature: Signature, policy: Policy) -> None:
        self.compiler, self.signature, self.policy = compiler, signature, policy
        self.plan = self._accepted(make_plan(compiler.graph, self.signature, policy))
        self.warming = 0  # Background warm-ups in progress.
        self._plans = [self.plan]
        self._exact: dict[Any, Route] = {}
        self._lock = threading.Lock()

    def route(self, feeds: Feeds, shapes: Shapes) -> Route:
        fault = "its inputs are not as the model declares them"
        for plan in self._plans:
            if (sizes := plan.analysis.signature.sizes(shapes)) is not None:
                if not (broken := plan.analysis.broken(sizes)):
                    return self._within(plan, sizes)
                if plan is self.plan:
                    fault = broken
                    self._refuse_overflow(plan, sizes)
        self._ask_model(feeds, shapes, fault)
        with self._lock:
            return self._unusual(shapes, fault)

    def static(self, plan: Plan, stage: Static, real: Mapping[str, int]) -> Route:
        """The recipe of one stage, in the best bucket for these sizes."""
        self._refuse_overflow(
            plan, {n: real[n] for n in real.keys() - plan.analysis.signature.dims}
        )
        bucket: Mapping[str, int] | None = plan.bucket(stage, real)
        if bucket is None:
            bucket = {name: real[name] for name in plan.dims(stage)}
            self.compiler.warn_once(
                "no bucket",
                f"The model cannot run at any bucket that holds {bucket}, so such requests are "
                "compiled at their own size. `dynshape explain` lists what it needs of its sizes.",
            )
        if self.warming:
            ready = [
                each for each in self.compiler.ready(stage) if _stands_in(plan, stage, real, each)
            ]
            bucket = min(ready, key=lambda each: math.prod(each.values()), default=bucket)
        return self.compiler.recipe(plan.analysis, stage, real, bucket).run

    def _within(self, plan: Plan, sizes: Mapping[str, int]) -> Route:
        self._refuse_overflow(plan, sizes)
        stages, name = plan.analysis.stages, plan.excess(sizes)
        if name and self.policy.overflow == "split":
            return Chunks(
                plan.analysis.statics[0], name, sizes[name], plan.maxima[name][0], self._part
            )
        if fault := dispute(plan.analysis):
            return self._never_static(fault)
        if len(stages) == 1 and isinstance(stages[0], Static):
            return self.static(plan, stages[0], sizes)
        return Pipeline(plan.analysis, sizes, self.compiler, partial(self.static, plan))

    def _never_static(self, fault: str) -> Route:
        if self.policy.padding == "strict" or not self.policy.allows_cpu:
            raise UnsafePaddingError(f"{fault} Use padding='exact', and allow the CPU.")
        self.compiler.warn_once(fault, f"{fault} Requests run unpadded on the CPU.")
        return self.compiler.unpadded

    def _part(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        return self.route(*checked(self.signature, feeds))(names, feeds, options)

    def _refuse_overflow(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        overflow = self.policy.overflow
        for name, (most, _) in plan.maxima.items():
            if sizes.get(name, 0) <= most:
                continue
            if overflow == "grow":
                message = f"{name} is {sizes[name]}, over its largest bucket, {most}, so it grows."
                self.compiler.warn_once(("grow", name), message)
            elif overflow == "error":
                raise plan.overflow(name, sizes[name])
            elif not plan.analysis.is_independent(name):
                why = ", and its positions are not known to be independent, so it cannot be split"
                raise plan.overflow(name, sizes[name], why)

    def _ask_model(self, feeds: Feeds, shapes: Shapes, fault: str) -> None:
        try:
            self.compiler.unpadded(self.compiler.graph.outputs, feeds, quietly())
        except _REJECTIONS as error:
            raise FeedError(
                f"The model rejects this request ({describe(shapes)}): "
                f"{_disagreement(self.signature, shapes) or fault}. onnxruntime says: {error}"
            ) from error

    def _unusual(self, shapes: Shapes, fault: str) -> Route:
        graph, signature = self.compiler.graph, self.signature.fitted(shapes)
        sizes = signature.sizes(shapes) or {}
        if (key := tuple(shapes.items())) in self._exact:
            return self._exact[key]
        if len(self._plans) < _MOST_PLANS:
            plan = make_plan(graph, signature, self.policy, witness=sizes)
            if plan.analysis.leaks and plan.analysis.has_empty_tensor(sizes):
                return self.compiler.unpadded  # onnxruntime is laxer than ONNX about empty tensors.
            if not (broken := plan.analysis.broken(sizes)):
                self._plans = [*self._plans, self._accepted(plan)]
                return self._within(plan, sizes)
            fault = broken
        if not all(sizes.values()):
            return self.compiler.unpadded  # There is nothing to compile for an empty request.
        notice = f"A request ({describe(shapes)}) cannot be padded exactly: {fault}."
        if self.policy.padding == "strict":
            raise UnsafePaddingError(
                f"{notice} With padding='exact' it is compiled at its own size."
            )
        self.compiler.warn_once(fault, f"{notice} Such requests are compiled at their own size.")
        exact = make_plan(graph, signature.frozen(shapes), Policy(allows_cpu=False), witness={})
        stage = exact.analysis.statics[0]
        if unreliable := dispute(exact.analysis):
            return self._never_static(unreliable)
        self._exact[key] = self.compiler.recipe(exact.analysis, stage, sizes, sizes).run
        return self._exact[key]

    def _accepted(self, plan: Plan) -> Plan:
        if notice := fallback_notice(plan.analysis):
            if self.policy.padding == "strict":
                raise UnsafePaddingError(
                    f"{notice.cause} Use padding='exact' to take a slower route, or give "
                    f"{' and '.join(notice.dims)} the value 'exact' in dims."
                )
            self.compiler.warn_once(notice.cause, f"{notice.cause} {notice.effect}")
        return plan


def _stands_in(
    plan: Plan, stage: Static, real: Mapping[str, int], bucket: Mapping[str, int]
) -> bool:
    unpadded = all(size == real[name] for name, size in bucket.items() if name not in plan.ladders)
    return unpadded and stage.fits(real, bucket)


def _disagreement(signature: Signature, shapes: Shapes) -> str | None:
    seen: dict[str, tuple[str, int]] = {}
    for each, axis, dim_name in signature.axes():
        size = (shapes[each.name] or ())[axis]
        first, expected = seen.setdefault(dim_name, (each.name, size))
        if size != expected:
            return f"{dim_name} is {expected} in {first} but {size} in {each.name}"
    return None
