"""What is checked of a drawn graph. Each function returns words that a long run counts."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import numpy as np

import dynshape
from dynshape._analysis import Signature
from dynshape._ir.registry import NEWEST, OLDEST, Trait, all_rules
from dynshape._ir.target import ANY_PROVIDER, Target
from dynshape._sizes import Point, all_dims
from tests.rules.generated.dependence import check_dependence
from tests.rules.generated.draft import Draft
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.generated.undefined import amplifies_rounding, is_defined
from tests.rules.harness import (
    REJECTIONS,
    Padded,
    check_session,
    plain,
    session_for,
)

_RANDOM = {rule.op for rule in all_rules() if Trait.RANDOM in rule.traits}


def one_node(draw, version):
    """A draft that ends in a node of this version."""
    g = Draft(draw, {"": OLDEST})
    opsets = [each for each in version.opsets if each >= OLDEST or version.domain]
    g.opsets[""] = g.integer(11, NEWEST[""]) if version.domain else OLDEST
    g.opsets[version.domain] = g.choice(*opsets or version.opsets)
    g.opset = g.opsets[""]
    g.generate(version.domain, version.op)
    return g


class Trial:
    """A draft, a bucket for it, and onnxruntime's answers."""

    def __init__(self, g):
        self.g, self.seen = g, set()
        self.rng = np.random.default_rng(g.integer(0, 1 << 16))
        self.bucket = {name: g.integer(2, 8) for name in sorted(all_dims(g.dims))}
        self.names = [n for node in g.nodes for n in node.output if n and not n.startswith("_")]
        self.exposed = g.model(self.names)
        self.is_random = any(node.op_type in _RANDOM for node in g.nodes)

    def check(self, session_share):
        """Every claim about every intermediate, and now and then a whole session."""
        if not (oracle := self.oracle(self.exposed, optimized=False)):
            return {"invalid"}
        target = self.g.choice(Target(), replace(ANY_PROVIDER, lacks_fused=True))
        poisoned = self.g.chance(0.6)
        requests = [(sizes, self.g.feeds(sizes, self.rng)) for sizes in self._sizes()]
        requests = [(*each, oracle(each[1])) for each in requests]
        if not any(expected for *_, expected in requests):
            return {"invalid"}
        graph = Padded(self.exposed, poisoned, target=target)
        assert not graph.crashes, graph.crashes
        self.seen |= {"answered", "fell back" if graph.analysis.leaks else "static"}
        if not self.is_random:
            self._check_facts(graph, requests, oracle)
        if self.g.chance(session_share) or self.is_random:
            self._check_session(graph, requests, oracle)
        return self.seen

    def oracle(self, model, optimized):
        try:
            with blaming_onnxruntime():
                return blaming_onnxruntime()(plain(model, optimized))
        except REJECTIONS as error:
            self.refusal = error
            return None

    def by_input_dim(self, sizes):
        """These sizes, under the names that dynshape has for the axes of the inputs."""
        at = Point(sizes)
        return {name: max(at(size), 0) for name, size in self._dims.items()}

    @cached_property
    def _dims(self):
        inputs = Signature.of(self.exposed.graph).inputs
        pairs = (p for x in self.g.inputs for p in zip(inputs[x.name].shape, x.shape, strict=True))
        return {name: size for name, size in pairs if isinstance(name, str)}

    def _sizes(self):
        """The bucket, one less, and mixtures with 1. The last may be empty."""
        rows = [self.bucket, {name: most - 1 for name, most in self.bucket.items()}]
        for least in (1, 1, 0):
            choices = {n: [least, least, b - 1, b, *range(1, b)] for n, b in self.bucket.items()}
            rows.append({n: own[self.rng.integers(len(own))] for n, own in choices.items()})
        return [row for index, row in enumerate(rows) if row not in rows[:index]]

    def _check_facts(self, graph, requests, oracle):
        bucket = {n: max(size, 1) for n, size in self.by_input_dim(self.bucket).items()}
        # A dim that is not padded takes a session for each size.
        for sizes, feeds, expected in requests[1:2] if graph.analysis.leaks else requests:
            if expected is None or not is_defined(self.exposed, feeds | expected):
                continue
            real = self.by_input_dim(sizes)
            with self._forgiving(feeds, expected):
                if graph.check(feeds, expected, real, bucket, self.rng):
                    self.seen.add("padded")
        sizes, feeds, expected = requests[0]
        real, padded = self.by_input_dim(sizes), [*filter(graph.analysis.is_padded, bucket)]
        if not expected or not padded or graph.analysis.broken(real):
            return
        if is_defined(self.exposed, feeds | expected):
            name, others = padded[self.rng.integers(len(padded))], self.g.feeds(sizes, self.rng)
            with self._forgiving(feeds, expected):
                if check_dependence(graph, name, real, feeds, others, oracle, self.rng):
                    self.seen.add("dependence")

    def _check_session(self, graph, requests, oracle):
        g = self.g
        read = {name for node in g.nodes for name in node.input}
        outputs = [name for name in self.names if name not in read]
        model, optimized = g.model(outputs), g.chance(0.7)
        if not (answer := self.oracle(model, optimized)):
            return
        bucket = self.by_input_dim(self.bucket)
        dims = {name: max(bucket[name], 1) for name in graph.analysis.free}
        # A name that an input has twice sets both axes.
        dims = {n: "exact" if g.chance(0.1) else b for n, b in dims.items() if ":" not in n}
        try:
            session = session_for(model, optimized, dims=dims)
        except dynshape.ConfigError as error:
            if "own limit" not in str(error):
                raise
            return
        self.seen.add("session")
        for sizes, feeds, inner in [*requests[1:3], *self._unusual(requests[-1], oracle)]:
            if not is_defined(self.exposed, feeds | (inner or {})):
                continue
            expected, real = answer(feeds), self.by_input_dim(sizes)
            if expected is None and g.may_answer_refusals:
                continue
            over = any(real[name] > most for name, most in bucket.items())
            try:
                if expected and self.is_random:
                    shapes = [y.shape for y in session.run(None, feeds)]
                    assert shapes == [y.shape for y in expected.values()]
                    continue
                with self._forgiving(feeds, inner):
                    check_session(session, feeds, expected, f"at {real} in {dims}")
                self.seen.add("rejected" if expected is None else "chunked" if over else "served")
            except dynshape.ShapeError as error:
                if not over or "largest bucket" not in str(error):
                    raise

    def _unusual(self, last, oracle):
        """A request over its bucket, or one with a number that is not finite. Then the last."""
        sizes = dict(self.bucket)
        if over := sizes and self.g.chance(0.7):
            sizes[self.g.choice(*sizes)] += self.g.integer(1, 9)
        else:
            sizes = {name: most - 1 for name, most in sizes.items()}
        feeds = self.g.feeds(sizes, self.rng)
        floats = [x for x in feeds.values() if x.size and x.dtype.kind == "f"]
        if floats and not over:
            x = floats[self.rng.integers(len(floats))]
            x.flat[self.rng.integers(x.size)] = self.g.choice(np.nan, np.inf, -np.inf)
        return [(sizes, feeds, oracle(feeds)), last]

    @contextmanager
    def _forgiving(self, feeds, expected):
        try:
            yield
        except AssertionError:
            if not expected or not amplifies_rounding(self.exposed, feeds, expected):
                raise
            self.seen.add("amplified rounding")
