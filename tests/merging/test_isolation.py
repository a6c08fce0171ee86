"""No request changes another's answer, and a failure belongs to the request that caused it."""

import numpy as np
import pytest

import dynshape
from dynshape._compile.ir.merging.step import MergeStep
from dynshape._runtime import RUN_ERRORS
from tests.merging.kit import attention, check_many, check_shared, graph_runs, merging, sequence
from tests.models import assert_same, encoder, floats, model, plain, tokens

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")

MODELS = {
    "states": attention(),
    "a finite mask": attention(masked=-1e4),
    "rows cleared of NaN": attention(cleared=True),
    "a sum": attention("y = ReduceSum(context, one)", "float[batch, 1, 4] y"),
    "a label that hides NaN": attention(
        "c = Gather<axis = 1>(context, first) y = ArgMax<axis = 1>(c)", "int64[batch, 1] y"
    ),
    "a threshold that hides NaN": attention(
        "m = ReduceMean<axes = [1]>(context) y = Greater(m, zero)", "bool[batch, 1, 4] y"
    ),
    "weights only": attention("y = Greater(soft0, zero)", "bool[batch, 2, seq, seq] y"),
}


def hostile(kind):
    feeds = sequence(6, seed=9)
    if kind == "all masked":
        feeds["mask"][:] = False
    else:
        feeds["x0"][0, 2:4] = kind
    return feeds


@pytest.mark.parametrize("name", MODELS)
def test_neighbours_that_are_not_finite_or_huge_or_all_masked(name):
    source, ordinary = MODELS[name], [sequence(n) for n in (5, 7, 3, 6)]
    session, oracle = merging(source, {"batch": 2, "seq": 32}), plain(source)
    check_shared(session, source, [*ordinary, sequence(6, seed=9)])
    for kind in (np.nan, np.inf, -np.inf, 3e38, -3e38, 1e19, 1e6, "all masked"):
        given = [*ordinary[:2], hostile(kind), *ordinary[2:]]
        results = session.run_many(None, given)
        assert_same(results.pop(2), session.run(None, hostile(kind)))
        for feeds, own in zip(ordinary, results, strict=True):
            assert_same(own, oracle.run(None, feeds))
    assert session.stats().compiles == 1


def test_not_one_bit_of_an_answer_depends_on_a_finite_neighbour():
    session = merging(attention(masked=-1e4), {"batch": 1, "seq": 32})
    quiet, loud = sequence(9, seed=1), sequence(9, seed=2)
    loud["x0"] *= 1e15
    first, second = (session.run_many(None, [sequence(5), each])[0] for each in (quiet, loud))
    np.testing.assert_array_equal(first[0], second[0])
    assert graph_runs(session) == 2


def test_the_rows_of_one_request_are_kept_apart_too():
    feeds = sequence(5, batch=4)
    source = MODELS["a threshold that hides NaN"]
    session = merging(source, {"batch": 1, "seq": 32})
    check_shared(session, source, [feeds])
    feeds["x0"][1, 0] = np.nan
    check_many(session, source, [feeds])


@pytest.mark.parametrize("dims", [{"batch_size": 1, "sequence_length": 64}, {"batch_size": 4}])
def test_a_bad_index_fails_its_own_request(dims):
    session, given = merging(encoder(), dims), [tokens(1, n) for n in range(3, 12)]
    given[6]["input_ids"][0, 1] = given[4]["input_ids"][0, 2] = 10_000
    with pytest.raises(RUN_ERRORS, match=r"^Request 4: .*out of data bounds"):
        session.run_many(None, given)
    check_shared(session, encoder(), given[:4])


@pytest.mark.parametrize("index", [4, 7, 40, -5, 2**40])
def test_an_index_past_its_own_request_never_reads_a_neighbour(index):
    source = model(
        """
        g (float[batch, seq] x, int64[batch, 1] at, int64 which) => (y, z) {
            y = GatherElements<axis = 1>(x, at)
            z = Gather<axis = 1>(x, which)
        }
        """
    )
    session = merging(source, {"batch": 2, "seq": 16})

    def request(length, at=-1, which=-2):
        return {"x": floats(1, length), "at": np.array([[at]]), "which": np.array(which)}

    check_shared(session, source, [request(5), request(4), request(3)])
    for bad in (request(4, at=index), request(4, which=index)):
        with pytest.raises(RUN_ERRORS, match=r"^Request 1: "):
            session.run_many(None, [request(5), bad, request(3)])


def test_rows_and_segments_that_are_left_over_cannot_fail():
    source = model(
        """
        g (int64[batch, seq] x, int64[batch, 1] by) => (y) <int64[1] one = {1}> {
            total = ReduceSum(x, one)
            y = Div(total, by)
        }
        """
    )
    given = [{"x": np.arange(n)[None], "by": np.array([[2]])} for n in (3, 5)]
    check_shared(merging(source, {"batch": 4, "seq": 16}), source, given)


def test_a_merging_rule_that_crashes_is_an_error(monkeypatch):
    monkeypatch.setattr(MergeStep, "unchanged", lambda *args: [][0])
    with pytest.raises(dynshape.DynshapeError, match=r"rule for merging the \w+ node .*IndexError"):
        merging(attention(), {"batch": 2, "seq": 32})
