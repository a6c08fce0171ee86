"""Comparing a padded graph, and each fact that the analysis claims of it, with onnxruntime."""

import itertools
import warnings
from dataclasses import replace
from functools import reduce

import numpy as np
import onnxruntime as ort
import pytest
from onnx import ModelProto, helper

import dynshape
from dynshape._compile.ir.facts import Special
from dynshape._compile.passes import Constraints, Tensor, analyse, signature_of
from dynshape._compile.passes.walk import FAULTY_RULE, MALFORMED
from dynshape._compile.planning.lowering import ports_of
from dynshape._compile.planning.specialize import specialize
from dynshape._config.target import ANY_PROVIDER
from dynshape._model import load_model
from dynshape._runtime import RUN_ERRORS
from dynshape._serve.place import in_corner
from dynshape._session.compiling import graph_of
from dynshape._sizes import Kind, Point, Variable, at_bucket, is_measured, substitute

REJECTIONS = (*RUN_ERRORS, RuntimeError)
CPU = ["CPUExecutionProvider"]
_TARGET = replace(ANY_PROVIDER, attends_as_cpu=True)


def options(optimized=True):
    made = ort.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = 1, 4
    if not optimized:
        made.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return made


def plain(model, optimized=True, arena=True, reuse=True):
    """A function from feeds to onnxruntime's results by name, or to None if it rejects them."""
    made = options(optimized)
    made.enable_cpu_mem_arena, made.enable_mem_reuse = arena, arena and reuse
    session = ort.InferenceSession(model.SerializeToString(), made, CPU)
    names = [output.name for output in model.graph.output]

    def run(feeds):
        try:
            return dict(zip(names, session.run(names, feeds), strict=True))
        except REJECTIONS as error:
            if not (reuse and is_misplanned(error)):
                return None
        results = plain(model, optimized, arena, reuse=False)(feeds)
        return results and Replanned(results)

    return run


class Replanned(dict):
    """Results that onnxruntime gives only if it reuses no buffer. A session may fail as it does."""


def is_misplanned(error):
    """onnxruntime gave one buffer to two tensors, having wrongly inferred that they are alike."""
    return "attempting to re-use buffer" in str(error)


def assert_same(got, expected, label="", tolerance=1e-4):
    if not isinstance(expected, np.ndarray):
        return np.testing.assert_equal(got, expected, label)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), label
    if (got == expected).all():
        return None
    if expected.dtype.kind != "f" or not tolerance:
        return np.testing.assert_array_equal(got, expected, label)
    tolerance = max(tolerance, 1e-2) if expected.dtype == np.float16 else tolerance
    scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=1))
    with np.errstate(all="ignore"):
        if (abs(got - expected) <= tolerance * scale).all():  # Far quicker than numpy's own test.
            return None
    return np.testing.assert_allclose(got, expected, tolerance, tolerance * scale, err_msg=label)


def agree(first, second, tolerance=1e-4):
    """Whether two answers of `plain` are the same."""
    if first is None or second is None:
        return first is second
    try:
        for name in first:
            assert_same(first[name], second[name], tolerance=tolerance)
    except AssertionError:
        return False
    return True


def with_every_output(model):
    exposed = ModelProto()
    exposed.CopyFrom(model)
    known = {"", *(output.name for output in model.graph.output)}
    names = [name for node in model.graph.node for name in node.output if name not in known]
    names = [name for name in names if not name.startswith("_")]
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return exposed


def poison(rng, shape, dtype):
    if dtype.kind == "O":
        return np.full(shape, "poison", object)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.7)
    if dtype.kind == "f":
        most = np.finfo(dtype).max
        choices = [np.nan, np.inf, -np.inf, most, -most, 1e4, -1e4]
    else:
        limits = np.iinfo(dtype)
        choices = [limits.min, limits.max, 0, 100, max(limits.min, -1)]
    return np.asarray(rng.choice(np.array(choices, dtype), shape))


class Padded:
    """The static graph of a model, run by hand, so that its padding can be set and read.

    If `poisoned`, the analysis may assume nothing of the inputs' padding, which holds NaN, infinity
    and extreme values. Otherwise it is zero, as in a session.
    """

    def __init__(self, model, poisoned, witness=None, target=_TARGET):
        self.graph, self.poisoned = graph_of(load_model(model), target), poisoned
        constraints = Constraints(zeroed=not poisoned, allows_cpu=False, witness=witness)
        self.analysis = analyse(self.graph, signature_of(self.graph.proto), constraints)
        (self.stage,) = self.analysis.stages
        self._sessions = {}

    @property
    def crashes(self):
        leaks = self.analysis.leaks
        return [each for each in leaks if MALFORMED in each.reason or FAULTY_RULE in each.reason]

    def all_sizes(self, free):
        """The size of every dim, given those that follow no other."""
        return {name: Point(free)(size) for name, size in self.analysis.sizes.items()}

    def point(self, sizes, bucket):
        """Where a request sits in this bucket, or None if the bucket cannot serve it."""
        analysis = self.analysis
        bucket = {n: (bucket if analysis.is_padded(n) else sizes)[n] for n in analysis.free}
        if (
            self.stage.program.unreliable
            or analysis.broken(sizes)
            or not self.stage.fits(sizes, bucket)
        ):
            return None
        return bucket, Point(sizes, bucket)

    def check(self, feeds, expected, sizes, bucket, rng):
        """Compare each of `expected` and the claims about it. Returns whether it was padded."""
        if not (placed := self.point(sizes, bucket)):
            return False
        bucket, point = placed
        layout = in_corner(
            ports_of(self.stage.inputs), {}, self.stage.program.size_inputs, point, {}
        )
        padded = {name: feeds[name] for name in layout.unpadded} | dict(layout.size_inputs)
        for name, region, _ in layout.copies:
            room = layout.inputs[name]
            blank = np.full(room.shape, room.fill, room.dtype)
            padded[name] = poison(rng, room.shape, room.dtype) if self.poisoned else blank
            padded[name][region] = feeds[name]
        session, facts = self._session(bucket)
        try:
            results = dict(zip(facts, session.run(list(facts), padded), strict=True))
        except REJECTIONS:
            if not self.stage.failure_flag:
                raise
            return False
        if results.pop(self.stage.failure_flag, False):
            return False  # A session would run the request again, as it would after a failure.
        for name in results:
            fact, label = facts[name], f"{name} at {sizes} in {bucket}"
            wanted = expected[name.removesuffix("~raw")]
            if isinstance(fact, Tensor):
                check_fact(fact, results[name], wanted, point, label)
            else:
                assert_same(results[name], wanted, label)
        return any(feeds[name].shape != room.shape for name, room in layout.inputs.items())

    def _session(self, bucket):
        if (key := tuple(bucket.values())) not in self._sessions:
            program = self.stage.program
            raw = {f"{n}~raw": program.facts[n] for n in self.stage.outputs}
            raw = {n: x for n, x in raw.items() if x is not program.outputs[n[:-4]]}
            program = replace(program, outputs={**program.outputs, **raw})
            static = self.graph.model.serialize(specialize(self.graph, program, bucket))
            session = ort.InferenceSession(static, options(optimized=False), CPU)
            self._sessions[key] = session, program.outputs
        return self._sessions[key]


def check_fact(fact, array, expected, point, label):
    """`array` is the whole bucket of a tensor, and `expected` its real part."""
    assert fact.dtype == expected.dtype, f"the type of {label}"
    assert tuple(map(point, fact.shape)) == expected.shape, f"the size of {label}"
    assert tuple(point(at_bucket(n)) for n in fact.shape) == array.shape, f"the bucket of {label}"
    real = [_real_places(axis, point) for axis in fact.axes]
    assert_same(np.asarray(array[np.ix_(*real)], array.dtype), expected, label)
    filled = [index for index, axis in enumerate(fact.axes) if axis.filled]
    for index in filled:
        places = [mask | (other in filled) for other, mask in enumerate(real)]
        places[index] = ~real[index]
        _check_fill(fact.fill, array[np.ix_(*places)], expected, index, f"the fill of {label}")
    if fact.span and np.isfinite(expected).all():
        low, high = np.add(fact.span, np.abs(fact.span) * [-1e-3, 1e-3])
        wide = array.astype(np.float64)
        inside = np.isfinite(wide) & ~(wide < low) & ~(wide > high)
        if fact.dtype == np.float16 and np.isinf(fact.span).any():
            inside |= ~np.isfinite(wide)  # Spans overlook overflow: test_trust.py covers it.
        assert inside.all(), f"the span {fact.span} of {label} leaves out {wide[~inside][0]}"
    # Only the graph knows a value that follows the data, and its answer was compared above.
    if fact.value is not None and not any(map(is_measured, fact.value.flat)):
        values = np.array([point.scalar(each) for each in fact.value.flat])
        assert_same(values.astype(fact.dtype).reshape(fact.value.shape), expected, label, 1e-6)
    if fact.formula is not None:
        for index in itertools.islice(np.ndindex(expected.shape), 64):
            places = {Variable(str(i), Kind.POSITION): at for i, at in enumerate(index[::-1])}
            value = point(substitute(fact.formula, places))
            assert value == expected[index], f"the formula {fact.formula} of {label}"


def _real_places(axis, point):
    factors = axis.factors or [axis.size]
    masks = [np.arange(point(at_bucket(factor))) < point(factor) for factor in factors]
    return reduce(np.logical_and.outer, masks).ravel()


def _check_fill(fill, padding, real, axis, label):
    if fill is Special.ZERO_OR_NAN:
        assert ((padding == 0) | np.isnan(real).all(axis, keepdims=True)).all(), label
    else:
        assert (padding == fill).all(), f"{label} is not {fill}"


def session_for(model, optimized=True, **settings):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        data = model.SerializeToString()
        return dynshape.InferenceSession(data, options(optimized), CPU, **settings)


def check_session(session, feeds, expected, label=""):
    """A session answers as onnxruntime does, and raises if that rejected the request."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dynshape.DynshapeWarning)
        if expected is None:
            with pytest.raises((dynshape.ShapeError, dynshape.ProviderError, *REJECTIONS)):
                session.run(None, feeds)
                pytest.fail(f"onnxruntime rejects the request {label}")
            return
        try:
            results = session.run(list(expected), feeds)
        except (dynshape.ShapeError, *REJECTIONS) as error:
            if is_misplanned(error) and isinstance(expected, Replanned):
                return
            raise
    for name, result in zip(expected, results, strict=True):
        assert_same(result, expected[name], f"{name} {label}")


def edge_sizes(bucket, rng):
    """Each dim at its bucket, just below it, between, at 1 and at 0. Long before short."""
    if len(bucket) == 1:
        return [{name: size} for name, most in bucket.items() for size in range(most, -1, -1)]
    choices = [(most, most - 1, most // 2, 1, 0) for most in bucket.values()]
    rows = list(zip(*choices, strict=True))
    for index, own in enumerate(choices):
        for size in own:
            others = [int(rng.integers(2, most + 1)) if most > 1 else 1 for most in bucket.values()]
            rows.append((*others[:index], size, *others[index + 1 :]))
    return [dict(zip(bucket, row, strict=True)) for row in dict.fromkeys(rows)]


def check_case(case):
    """Every intermediate with poisoned and with zero padding, then the outputs of a session."""
    rng, exposed = np.random.default_rng(0), with_every_output(case.model)
    graphs = [Padded(exposed, poisoned=True), Padded(exposed, poisoned=False)]
    assert not graphs[0].crashes
    verdicts = dynshape.analyze(case.model.SerializeToString()).verdicts
    static = set(verdicts.values()) <= {"safe", "repaired"}
    assert static == case.static, [each.reason for each in graphs[0].analysis.leaks]
    bucket = case.buckets(graphs[0].analysis.free)
    inner, outer = plain(exposed, optimized=False), plain(case.model)
    session, answered, padded = session_for(case.model, dims=bucket), 0, 0
    for free in edge_sizes(bucket, rng):
        sizes = graphs[0].all_sizes(free)
        if min(sizes.values(), default=1) < (0 if case.empty else 1):
            continue
        feeds = case.feeds(sizes, rng)
        if (expected := inner(feeds)) is not None:
            answered += 1
            padded += sum(graph.check(feeds, expected, sizes, bucket, rng) for graph in graphs)
        check_session(session, feeds, outer(feeds), f"at {sizes}")
    assert answered, "onnxruntime rejects every request"
    assert padded or not case.static, "no request was padded"
