"""Merging sessions, and the check that each request gets the answer that it gets alone."""

import numpy as np
import onnxruntime as ort

import dynshape
from tests.models import assert_same, model, plain


def merging(source, dims, **settings):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return dynshape.InferenceSession(source, options, dims=dims, merge=True, **settings)


def graph_runs(session):
    return sum(bucket.runs for bucket in session.stats().buckets)


def check_shared(session, source, requests, runs=1):
    """A fallback gives the right answers too, so this also counts the runs that they took."""
    before = graph_runs(session)
    check_many(session, source, requests)
    assert graph_runs(session) - before == runs


def check_many(session, source, requests):
    oracle, results = plain(source), session.run_many(None, requests)
    assert len(results) == len(requests)
    for feeds, own in zip(requests, results, strict=True):
        assert_same(own, oracle.run(None, feeds))
    return results


def attention(
    ending="y = Identity(context)", result="float[batch, seq, 4] y", cleared=False, masked="-inf"
):
    """Two layers of two heads under an additive mask. `cleared` zeroes the rows that it empties."""
    clearing = "lost{n} = IsNaN(soft{n}) weights{n} = Where(lost{n}, zero, soft{n})"
    layer = (
        """
        split{n} = Reshape(x{n}, heads)
        q{n} = Transpose<perm = [0, 2, 1, 3]>(split{n})
        k{n} = Transpose<perm = [0, 2, 3, 1]>(split{n})
        scores{n} = MatMul(q{n}, k{n})
        masked{n} = Add(scores{n}, bias)
        soft{n} = Softmax(masked{n})
        """
        + (clearing if cleared else "weights{n} = Identity(soft{n})")
        + """
        mixed{n} = MatMul(weights{n}, q{n})
        joined{n} = Transpose<perm = [0, 2, 1, 3]>(mixed{n})
        x{m} = Reshape(joined{n}, flat)
        """
    )
    return model(
        f"""
        attention (float[batch, seq, 4] x0, bool[batch, seq] mask) => ({result})
        <int64[4] heads = {{0, 0, 2, 2}}, int64[3] flat = {{0, 0, 4}}, int64[2] middle = {{1, 2}},
         int64[1] one = {{1}}, int64 first = {{0}}, float zero = {{0}}, float never = {{{masked}}}>
        {{
            keys = Unsqueeze(mask, middle)
            bias = Where(keys, zero, never)
            {layer.format(n=0, m=1)} {layer.format(n=1, m=2)}
            context = Identity(x2)
            {ending}
        }}
        """
    )


def sequence(length, batch=1, seed=0):
    x = np.random.default_rng([seed, length]).normal(0, 1, (batch, length, 4))
    return {"x0": x.astype(np.float32), "mask": np.ones((batch, length), bool)}
