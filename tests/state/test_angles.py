"""Rotary angles that follow from the length of a cache, on a provider that computes in halves."""

import numpy as np
import pytest

import dynshape
from tests.models import assert_same, check, floats, plain
from tests.runtime.kit import NO_CPU, QNN, need, options
from tests.state.test_proofs import build

OWN = "own = Range(begin, end, i1)"
OUTER = "rows = Unsqueeze(own, v1)  f = Cast<to=1>(rows)  h = Mul(f, rates)"
ANGLES = {
    "a column": f"{OWN}  {OUTER}",
    "a product": f"""{OWN}  row = Unsqueeze(own, v0)  f = Cast<to=1>(row)
        column = Unsqueeze(rates, v1)  m = MatMul(column, f)  h = Transpose(m)""",
    "counted from the end": f"n = Squeeze(s)  r = Range(i0, n, i1)  own = Sub(end, r)  {OUTER}",
}


def rotating(angles, length="seq"):
    return build(
        f"""g (float[1,{length},8] x, float[1,past,8] old) => (float[1,?,8] y, float[1,?,8] new) {{
        p = Shape<start=1, end=2>(old)  s = Shape<start=1, end=2>(x)  t = Add(p, s)
        begin = Squeeze(p)  end = Squeeze(t)  {angles}  both = Concat<axis=1>(h, h)
        cos = Cos(both)  sin = Sin(both)  u = Mul(x, cos)  y = Add(u, sin)
        new = Concat<axis=1>(old, y) }}""",
        rates=np.float32([0.9, 0.3, 0.07, 0.001]),
    )


def step(past, count):
    return {"x": floats(1, count, 8), "old": np.zeros((1, past, 8), np.float32)}


@pytest.mark.parametrize(
    ("angles", "length"), [*((each, "seq") for each in ANGLES.values()), (ANGLES["a column"], 1)]
)
def test_late_positions_keep_their_precision_on_qnn(angles, length):
    source, dims = rotating(angles, length), {"past": 4096} | ({} if length == 1 else {"seq": 4})
    session = dynshape.InferenceSession(
        source, options(NO_CPU), [need(QNN)], dims=dims, check=False
    )
    for past in (0, 3001, 4096):
        check(session, plain(source), step(past, 1 if length == 1 else 3), 5e-3)
    assert session.stats().compiles == 1


@pytest.mark.parametrize(
    "angles",
    [
        ANGLES["a product"],
        f"n = Squeeze(s)  r = Range(i0, n, i1)  own = Mul(r, begin)  {OUTER}",
        f"r = Range(begin, end, i1)  own = Div(r, i6)  {OUTER}",
    ],
    ids=["straight", "position times size", "rounded down"],
)
def test_an_export_for_any_provider_has_the_models_angles(angles, tmp_path):
    source, path = rotating(angles), tmp_path / "padded.onnx"
    dynshape.export(source, path, dims={"seq": 4, "past": 1024})
    check(plain(path.read_bytes()), plain(source), step(1000, 3), 5e-4)


def test_packed_requests_keep_their_precision_on_qnn():
    source = build(
        f"""g (float[b,seq,4] x) => (float[b,seq,4] y) {{ s = Shape<start=1, end=2>(x)
        n = Squeeze(s)  own = Range(i0, n, i1)  {OUTER}  cos = Cos(h)  y = Mul(x, cos) }}""",
        rates=np.float32([0.9, 0.3, 0.07, 0.001]),
    )
    dims, requests = {"b": 1, "seq": 512}, [{"x": floats(1, n, 4)} for n in (17, 400)]
    session = dynshape.InferenceSession(
        source, options(NO_CPU), [need(QNN)], dims=dims, merge=True, check=False
    )
    for feeds, results in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(results, plain(source).run(None, feeds), 5e-3)
    assert [bucket.runs for bucket in session.stats().buckets] == [1]
