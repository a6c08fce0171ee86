"""One random graph, and what is checked of it."""

import numpy as np
from hypothesis import strategies

import dynshape
from tests.rules.fuzz import layers  # noqa: F401  Importing them enrols them.
from tests.rules.fuzz.draft import Draft
from tests.rules.fuzz.moves import MOVES
from tests.rules.harness import (
    REJECTIONS,
    Padded,
    assert_same,
    check_session,
    plain,
    session_for,
    with_every_output,
)

# onnxruntime's answer for a NaN among their inputs depends on its position in memory.
_ORDERING = ("Max", "Min", "TopK", "Hardmax", "Quantize", "LogSumExp", "Clip", "Scatter", "Resize")
# It leaves their results uninitialised if an input is empty, as it does a Concat's of odd shapes.
_PRODUCTS = ("MatMulInteger", "Einsum", "MatMul", "Gemm")
# These end the process if an input is empty.
_FRAGILE = ("Einsum", "GRU", "LSTM", "RNN", "InstanceNormalization", "Attention")


def compose(seed):
    draft = Draft(seed)
    draft.input()
    wanted = draft.randint(2, 12)
    while len(draft.nodes) < wanted:
        draft.attempt(draft.choice(MOVES) if draft.maybe(0.97) else Draft.input)
    return draft


def drafts(count):
    """The graphs of the first seeds, which are the same whatever the version of hypothesis."""
    return strategies.integers(0, count - 1).map(compose)


def check(draft):
    """Returns what happened, in words that a long run counts."""
    case, rng = draft.case(), np.random.default_rng(draft.getrandbits(32))
    exposed = with_every_output(case.model)
    try:
        oracle = plain(exposed, optimized=False)
    except REJECTIONS:
        return {"refused by onnxruntime"}
    # Spans overlook overflow, which extreme integers cause once they are floats.
    overflows = "Cast<to=1" in case.nodes and "int" in case.inputs
    graph = Padded(exposed, poisoned=draft.maybe(0.6) and not overflows)
    assert not graph.crashes or draft.opset < 11, graph.crashes
    free = {name: draft.sizes[name] for name in graph.analysis.free}
    bucket = {name: size + draft.choice([0, 1, 2, 2, 4, 6]) or 1 for name, size in free.items()}
    seen = {"fell back" if graph.analysis.leaks else "static"}

    def request(sizes, extreme=False):
        feeds = case.feeds(sizes, rng)
        for array in feeds.values():
            if extreme and array.size and array.dtype.kind == "f" and draft.maybe():
                array.flat[draft.randrange(array.size)] = draft.choice([np.nan, np.inf, -np.inf])
        return feeds, oracle(feeds)

    for sizes in _within(draft, graph, free, bucket):
        feeds, expected = request(sizes)
        comparable = expected and _is_defined(case, feeds, expected)
        if comparable and graph.check(feeds, expected, sizes, bucket, rng):
            seen.add("padded")

    outputs = [output.name for output in case.model.graph.output]
    optimized = draft.maybe(0.3)
    exact = {name: "exact" for name in bucket if draft.maybe(0.1)}
    try:
        answer = plain(case.model) if optimized else oracle
    except REJECTIONS:
        return seen | {"refused by onnxruntime"}
    try:
        session = session_for(case.model, optimized, dims=bucket | exact)
    except dynshape.ConfigError as error:
        assert "own limit" in str(error)
        return seen
    for sizes in _unusual(draft, graph, free, bucket):
        feeds, expected = request(sizes, draft.maybe(0.15))
        if not _is_defined(case, feeds, expected):
            continue
        expected = expected and {name: expected[name] for name in outputs}
        if optimized and not _agree(expected, answer(feeds)):
            continue
        over = any(sizes[name] > most for name, most in bucket.items())
        try:
            check_session(session, feeds, expected, sizes)
            seen.add("rejected" if expected is None else "chunked" if over else "answered")
        except dynshape.ShapeError as error:
            if not over or "largest bucket" not in str(error):
                raise
    return seen


def _within(draft, graph, free, bucket):
    smaller = [
        {
            name: draft.choice([1, most - 1, most, draft.randint(0, most)])
            for name, most in bucket.items()
        }
        for _ in range(4)
    ]
    every = map(graph.all_sizes, [free, *smaller])
    return [sizes for sizes in every if _can_run(draft, sizes)]


def _unusual(draft, graph, free, bucket):
    """Beside an ordinary request: one over a bucket, and one that may break any assumption."""
    requests = _within(draft, graph, free, bucket)[:2]
    if bucket:
        name = draft.choice([*bucket])
        requests.append(graph.all_sizes(free | {name: bucket[name] + draft.randint(1, 9)}))
    if names := graph.analysis.signature.dims:
        odd = {draft.choice(names): draft.choice([0, 1, 1, 2, 3])}
        requests.append({name: draft.sizes[name] for name in names} | odd)
    return [sizes for sizes in requests if _can_run(draft, sizes)]


def _agree(first, second):
    """onnxruntime's optimiser has faults of its own, and may drop a node that rejects a request."""
    if first is None or second is None:
        return first is second
    try:
        for name in first:
            assert_same(first[name], second[name])
    except AssertionError:
        return False
    return True


def _can_run(draft, sizes):
    fragile = any(op in node for node in draft.nodes for op in _FRAGILE)
    return min(sizes.values(), default=1) >= fragile


def _is_defined(case, feeds, expected):
    """Whether onnxruntime's answer is more than an accident of its kernels."""
    values = feeds | (expected or {})
    for node in case.model.graph.node:
        inputs = [values[name] for name in node.input if name in values]
        unordered = any(x.dtype.kind == "f" and np.isnan(x).any() for x in inputs)
        if unordered and any(part in node.op_type for part in _ORDERING):
            return False
        infinite = any(x.dtype.kind == "f" and np.isinf(x).any() for x in inputs)
        if infinite and node.op_type.endswith(("Normalization", "Einsum", "Resize")):
            return False  # Whether that gives inf or NaN depends on the order of the arithmetic.
        empty = [x for x in inputs if not x.size]
        if empty and node.op_type in _PRODUCTS:
            return False
        if empty and node.op_type == "Concat":
            others = {tuple(np.delete(x.shape, node.attribute[0].i)) for x in inputs}
            if len(others) > 1:
                return False
    return True
