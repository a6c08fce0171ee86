"""What is checked of a drawn graph. Each function returns words that a long run counts."""

import math
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pytest

import dynshape
from dynshape._compile.ir.inference import reads
from dynshape._compile.ir.registry import NEWEST, OLDEST, Trait, all_rules
from dynshape._compile.passes import signature_of
from dynshape._config.target import ANY_PROVIDER, Target
from dynshape._model.traverse import all_nodes
from dynshape._plan.windows import Window
from dynshape._sizes import Point, all_dims
from tests.rules.generated.dependence import check_dependence
from tests.rules.generated.draft import Draft
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.generated.undefined import (
    amplifies_rounding,
    has_memory,
    is_defined,
    is_rejected_by_unused,
    is_unusable,
    overwritten,
)
from tests.rules.generated.ways import Ways
from tests.rules.harness import (
    REJECTIONS,
    Padded,
    check_session,
    plain,
    session_for,
)

_RANDOM = {rule.op for rule in all_rules() if Trait.RANDOM in rule.traits}
_TARGETS = (
    Target(scatters_in_place=True, attends_as_cpu=True),
    replace(ANY_PROVIDER, lacks_fused=True, lacks_lengths=True, lacks_scan=True, fuses_where=True),
)
_FAILURES = (AssertionError, pytest.fail.Exception, dynshape.ShapeError, *REJECTIONS)
_MOST_ELEMENTS = 2**22
_NEVER_ROUNDED = ("the type of", "the bucket of", "the fill of", "the span")


def one_node(draw, version):
    """A draft that ends in a node of this version."""
    g = Draft(draw, {"": OLDEST})
    opsets = [each for each in version.opsets if each >= OLDEST or version.domain]
    g.opsets[""] = g.integer(11, NEWEST[""]) if version.domain else OLDEST
    g.opsets[version.domain] = g.choice(*opsets or version.opsets)
    g.opset = g.opsets[""]
    g.generate(version.domain, version.op)
    return g


class Request:
    """Feeds for some sizes of the dims. onnxruntime sees them only once its answer is needed."""

    def __init__(self, trial, sizes):
        self._trial, self.sizes = trial, trial.by_input_dim(sizes)
        self.feeds = trial.g.feeds(sizes, trial.rng)

    @cached_property
    def expected(self):
        """Every intermediate, or None if onnxruntime rejects the request."""
        return self._trial.inner(self.feeds)

    @cached_property
    def is_defined(self):
        return is_defined(self._trial.exposed, self.feeds | (self.expected or {}))


class Trial:
    """A draft, and onnxruntime's answers for it."""

    def __init__(self, g):
        self.g, self.seen = g, set()
        self.rng = np.random.default_rng(g.integer(0, 1 << 16))
        self.names = [n for node in g.nodes for n in node.output if n and not n.startswith("_")]
        self.exposed = g.model(self.names)
        self.is_random = any(node.op_type in _RANDOM for node in all_nodes(g.nodes))
        self.bucket = {name: max(size, 1) for name, size in self.by_input_dim(g.bucket).items()}

    @cached_property
    def model(self):
        """With only the results that nothing reads as its outputs."""
        read = {name for node in self.g.nodes for name in reads(node)} - overwritten(self.exposed)
        return self.g.model([name for name in self.names if name not in read - self.g.returned])

    @cached_property
    def inner(self):
        return self.oracle(self.exposed, optimized=False)

    def oracle(self, model, optimized):
        try:
            with blaming_onnxruntime():
                return blaming_onnxruntime()(plain(model, optimized))
        except REJECTIONS:
            return None

    def by_input_dim(self, sizes):
        """These sizes, under the names that dynshape has for the axes of the inputs."""
        at = Point(sizes)
        return {name: max(at(size), 0) for name, size in self._dims.items()}

    def request(self, sizes):
        """None if it would be too large."""
        return Request(self, sizes) if self._is_small(sizes) else None

    def any_request(self):
        return self.request(self._mixed(1))

    def any_dim(self):
        used = sorted(all_dims(self.g.dims))
        return used[self.rng.integers(len(used))] if used else None

    def check(self, session_share):
        """Every claim about every intermediate, and now and then a whole session."""
        g = self.g
        rows = g.bucket, self._one_less(), self._mixed(1), self._mixed(1), self._mixed(0)
        distinct = {tuple(self.by_input_dim(row).values()): row for row in rows}
        requests = [Request(self, row) for row in distinct.values() if self._is_small(row)]
        if not self.inner or not any(each.expected for each in requests):
            return {"invalid"}
        graph = Padded(self.exposed, g.chance(0.6), target=g.choice(*_TARGETS))
        assert not graph.crashes, graph.crashes
        self.seen |= {"answered", "fell back" if graph.analysis.leaks else "static"}
        if self.is_random:
            self._check_shapes(graph, requests[-1])
            return self.seen
        # A dim that is not padded takes a session for each size.
        *first, last = requests[:2] if graph.analysis.leaks else requests
        for each in first[bool(graph.analysis.leaks) :]:
            self._check_facts(graph, each)
        self._check_dependence(graph, requests[0])
        self._check_tiles(graph)
        if g.chance(session_share):
            self._check_session(graph, [*requests[1:3], self._unusual(), requests[-1]])
        if not graph.analysis.leaks and g.chance(session_share / 5):
            self.seen |= Ways(self).check(Ways.merged)
        self._check_facts(graph, last)  # It may be empty, which a few kernels crash on.
        return self.seen

    @cached_property
    def _dims(self):
        inputs = signature_of(self.exposed.graph).inputs
        pairs = (p for x in self.g.inputs for p in zip(inputs[x.name].shape, x.shape, strict=True))
        return {name: size for name, size in pairs if isinstance(name, str)}

    def _is_small(self, sizes):
        """An input may have a dim on many axes, or a size that divides by one."""
        return all(math.prod(map(Point(sizes), x.shape)) <= _MOST_ELEMENTS for x in self.g.inputs)

    def _is_over(self, request):
        return any(request.sizes[name] > most for name, most in self.bucket.items())

    def _one_less(self):
        return {name: most - 1 for name, most in self.g.bucket.items()}

    def _mixed(self, least):
        choices = {n: [least, least, b - 1, b, *range(1, b)] for n, b in self.g.bucket.items()}
        return {name: own[self.rng.integers(len(own))] for name, own in choices.items()}

    def _unusual(self):
        """A request over its bucket, or one with a number that is not finite."""
        g = self.g
        if (used := sorted(all_dims(g.dims))) and g.chance(0.7):
            name = g.choice(*used)
            return Request(self, g.bucket | {name: g.bucket[name] + g.integer(1, 9)})
        request = Request(self, self._one_less())
        if floats := [x for x in request.feeds.values() if x.size and x.dtype.kind == "f"]:
            x = floats[self.rng.integers(len(floats))]
            x.flat[self.rng.integers(x.size)] = g.choice(np.nan, np.inf, -np.inf)
        return request

    def _check_facts(self, graph, request):
        if request.expected and request.is_defined:
            with self.forgiving(request):
                if graph.check(
                    request.feeds, request.expected, request.sizes, self.bucket, self.rng
                ):
                    self.seen.add("padded")

    def _check_dependence(self, graph, request):
        padded = [*filter(graph.analysis.is_padded, self.bucket)]
        if padded and request.expected and request.is_defined:
            name, other = padded[self.rng.integers(len(padded))], Request(self, self.g.bucket)
            with self.forgiving(request):
                if check_dependence(graph, name, request, other.feeds, self.inner, self.rng):
                    self.seen.add("dependence")

    def _check_tiles(self, graph):
        """Along a dim that has a window, in a request that is long enough for a few tiles."""
        claimed = graph.stage.program.claimed
        windowed = {name for _, name, how in claimed if isinstance(how, Window)}
        if not (names := sorted(windowed & {*graph.analysis.free} & self.g.bucket.keys())):
            return
        name = names[self.rng.integers(len(names))]
        self.seen |= Ways(self).check(partial(Ways.tiled, name=name))

    def _is_dropped(self, feeds):
        with blaming_onnxruntime():
            return is_rejected_by_unused(self.model, feeds)

    def _session(self, graph, optimized):
        # A name that an input has twice sets both of its axes.
        named = [name for name in graph.analysis.free if ":" not in name]
        dims = {name: "exact" if self.g.chance(0.1) else self.bucket[name] for name in named}
        try:
            return session_for(self.model, optimized, dims=dims)
        except dynshape.ConfigError as error:
            if not is_unusable(error):
                raise
            return None

    def _check_shapes(self, graph, request):
        """That is all that random numbers have in common."""
        if not request.expected or not (session := self._session(graph, optimized=False)):
            return
        names = [output.name for output in self.model.graph.output]
        with self._overflowing(request):
            for name, y in zip(names, session.run(names, request.feeds), strict=True):
                expected = request.expected[name]
                assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
            self.seen.add("served")

    def _check_session(self, graph, requests):
        optimized = self.g.chance(0.7) and not has_memory(self.model)
        answer = self.oracle(self.model, optimized)
        if not answer or not (session := self._session(graph, optimized)):
            return
        self.seen.add("session")
        for request in dict.fromkeys(requests):
            if not request.is_defined:
                continue
            expected, label = answer(request.feeds), f"at {request.sizes} in {self.bucket}"
            if expected is None and self._may_be_answered(request.feeds, answer):
                continue
            with self._overflowing(request):
                with self.forgiving(request):
                    try:
                        check_session(session, request.feeds, expected, label)
                    except _FAILURES:  # onnxruntime is as right with its optimiser the other way.
                        if not (other := self.oracle(self.model, not optimized)):
                            raise
                        check_session(session, request.feeds, other(request.feeds), label)
                served = "chunked" if self._is_over(request) else "served"
                self.seen.add("rejected" if expected is None else served)

    def _may_be_answered(self, feeds, answer):
        """Of a rejected request. A dropped node raises nothing for values, but must for sizes."""
        if self.g.may_answer_refusals:
            return True
        floats = {name: x for name, x in feeds.items() if x.dtype.kind == "f"}
        tame = {name: np.where(np.isfinite(x), x, x.dtype.type(1)) for name, x in floats.items()}
        ones = ({name: np.ones_like(x)} for name, x in feeds.items() if x.dtype.kind == "i")
        others = (feeds | tame | each for each in ({}, *ones))
        return self._is_dropped(feeds) and any(answer(each) is not None for each in others)

    @contextmanager
    def _overflowing(self, request):
        """A request over its bucket may be refused for that."""
        try:
            yield
        except dynshape.ShapeError as error:
            if not self._is_over(request) or "largest bucket" not in str(error):
                raise

    @contextmanager
    def forgiving(self, request):
        """For a comparison, which a graph that amplifies rounding may fail."""
        try:
            yield
        except AssertionError as error:
            if not request.expected or str(error).startswith(_NEVER_ROUNDED):
                raise
            if not amplifies_rounding(self.exposed, request.feeds, request.expected):
                raise
            self.seen.add("amplified rounding")
