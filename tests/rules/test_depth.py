"""Deep nesting and long chains take time in proportion to the model, or meet a stated limit."""

import numpy as np
import onnx.parser
import pytest

import dynshape
from dynshape._compile.passes.walk import Walk
from dynshape._runtime import VERSION
from tests.rules.cases import Case
from tests.rules.harness import check_session, plain, session_for

pytestmark = pytest.mark.skipif(VERSION < (1, 32), reason="it takes minutes to load deep graphs")

_BODY = "(int64 i{0}, bool c{0}, float[?,?] v{0}) => (bool d{0}, float[?,?] o{0})"
LEVELS = {
    "counted loop": f"y{{0}} = Loop(one, , x) <body = b {_BODY} "
    "{{ {2} o{0} = Add(y{1}, v{0}) d{0} = Identity(c{0}) }}>",
    "while loop": f"y{{0}} = Loop(, yes, x) <body = b {_BODY} "
    "{{ {2} o{0} = Add(y{1}, v{0}) d{0} = Less(i{0}, zero) }}>",
    "scan": "y{0} = Scan(x, x) <num_scan_inputs=1, body = b (float[?,?] v{0}, float[?] r{0}) "
    "=> (float[?,?] o{0}) {{ {2} o{0} = Add(y{1}, v{0}) }}>",
    "if on a size": "y{0} = If(empty) <then_branch = t () => (float[?,?] p{0}) {{ p{0} = Neg(x) }},"
    " else_branch = e () => (float[?,?] q{0}) {{ {2} q{0} = Concat<axis=1>(y{1}, x) }}>",
}
FEEDS = {"x": np.array([[1, -2, 3]], "f")}


def nested(kind, depth, innermost="y0 = Relu(x)"):
    body = innermost
    for level in range(1, depth + 1):
        body = LEVELS[kind].format(level, level - 1, body)
    return onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]> g (float[b,s] x) => (float[?,?] y{depth})
        <int64 one = {{1}}, int64 zero = {{0}}, bool yes = {{1}}>
        {{ shape = Shape(x) rows = Gather(shape, zero) empty = Less(rows, one) {body} }}"""
    )


@pytest.fixture
def visits(monkeypatch):
    """A function that analyses a model, and returns its verdicts and how many nodes were walked."""
    seen, visit = [], Walk.visit
    monkeypatch.setattr(Walk, "visit", lambda self, node: seen.append(0) or visit(self, node))

    def count(model):
        seen.clear()
        return set(dynshape.analyze(model.SerializeToString()).verdicts.values()), len(seen)

    return count


@pytest.mark.parametrize("kind", LEVELS)
def test_nesting_does_not_double_the_work(kind, visits):
    (_, shallow), (verdicts, deep) = visits(nested(kind, 6)), visits(model := nested(kind, 12))
    assert deep <= 4 * shallow
    assert verdicts <= {"safe", "repaired"}
    check_session(session_for(model, dims={"b": 2, "s": 4}), FEEDS, plain(model)(FEEDS))


def test_a_leak_deep_inside_is_not_tried_in_every_way_at_every_level(visits):
    leak = "u = Unique(x) m = ReduceMean(u) y0 = Add(x, m)"
    (_, shallow), (verdicts, deep) = (visits(nested("counted loop", n, leak)) for n in (4, 8))
    assert deep <= 4 * shallow
    assert verdicts == {"unpadded"}


@pytest.mark.parametrize("kind", ["scan", "if on a size"])
def test_nesting_past_the_limit_is_answered_unpadded(kind):
    model = nested(kind, 18)
    check_session(session_for(model, dims={"b": 2, "s": 4}), FEEDS, plain(model)(FEEDS))
    with pytest.raises(dynshape.UnsafePaddingError, match="nested more than 14 deep"):
        session_for(model, padding="strict")


def chain(link):
    nodes = "; ".join(link.format(index, index + 1) for index in range(70))
    return Case("float[1,s] x0", nodes).model, {"x0": np.arange(1, 51, dtype="f")[None]}


def test_strides_whose_product_passes_64_bits():
    model, feeds = chain(
        "t{0} = Pad(x{0}, [0,1,0,2]); x{1} = Slice(t{0}, [1], [9999999], [1], [2])"
    )
    session = session_for(model, dims={"s": 64}, padding="strict")
    check_session(session, feeds, plain(model)(feeds))


def test_a_formula_past_the_limit_is_answered_unpadded():
    model, feeds = chain("t{0} = Pad(x{0}, [0,1,0,2]); x{1} = Slice(t{0}, [0], [1000], [1])")
    check_session(session_for(model, dims={"s": 64}), feeds, plain(model)(feeds))
    with pytest.raises(dynshape.UnsafePaddingError, match="nests over 64 calls"):
        session_for(model, padding="strict")
