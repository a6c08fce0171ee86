"""Properties of the repairs for images that a tolerance would hide."""

import numpy as np
import onnx
import pytest

from tests.models import check, floats, model, plain
from tests.rules.harness import session_for


def both(text, feeds, opset=20, **dims):
    source = model(text, opset)
    session = session_for(onnx.load_from_string(source), dims=dims)
    results = session.run(None, feeds)
    assert [bucket.sizes for bucket in session.stats().buckets] == [dims]
    return results[0], plain(source).run(None, feeds)[0]


@pytest.mark.parametrize("bucket", [16, 48_000])
def test_the_error_of_grid_sample_does_not_grow_with_the_bucket(bucket):
    grid = np.random.default_rng(0).uniform(-1, 1, (1, 1, 200, 2)).astype(np.float32)
    got, expected = both(
        "g (float[1,1,4,w] x, float[1,1,200,2] at) => (float[1,1,1,?] y) { y = GridSample(x, at) }",
        {"x": floats(1, 1, 4, 9), "at": grid},
        w=bucket,
    )
    np.testing.assert_allclose(got, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("taps", [3, 5, 7])
def test_the_mean_of_a_window_of_whole_numbers_is_exact(taps):
    pool = f"AveragePool<kernel_shape=[{taps},{taps}], pads={[taps // 2] * 4}>"
    got, _ = both(
        f"g (float[1,1,h,w] x) => (float[1,1,h,w] y) {{ y = {pool}(x) }}",
        {"x": np.full((1, 1, 7, 9), 3, np.float32)},
        h=16,
        w=16,
    )
    assert (got == 3).all()


@pytest.mark.parametrize("how", ['mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1'])
@pytest.mark.parametrize("size", [(3, 4), (7, 9), (12, 15)])
def test_resize_spreads_a_nan_no_farther_than_onnxruntime(how, size):
    x = floats(1, 1, 7, 9)
    x[0, 0, 3, 8] = np.nan
    got, expected = both(
        f"g (float[1,1,h,w] x) => (float[1,1,?,?] y) <int64[4] to = {{1,1,{size[0]},{size[1]}}}> "
        f"{{ y = Resize<{how}>(x, , , to) }}",
        {"x": x},
        h=16,
        w=16,
    )
    known = ~np.isnan(expected)
    assert known.any()
    np.testing.assert_allclose(got[known], expected[known], atol=1e-5)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("mode", "padding"), [("cubic", "reflection"), ("nearest", "reflection"), ("cubic", "border")]
)
def test_samples_too_far_out_for_single_precision(mode, padding):
    form = f'mode = "{mode}", padding_mode = "{padding}"'
    text = f"g (float[1,1,4,w] x, float[1,1,n,2] at) => (y) {{ y = GridSample<{form}>(x, at) }}"
    source = model(text, 20)
    session = session_for(onnx.load_from_string(source), dims={"w": 64, "n": 32})
    for factor, cpu_runs in ((3000, 0), (1e6, 1)):
        feeds = {"x": floats(1, 1, 4, 50), "at": floats(1, 1, 30, 2) * factor}
        check(session, plain(source), feeds)
        assert session.stats().cpu_runs == cpu_runs
    check(session, plain(source), feeds | {"at": floats(1, 1, 70, 2)})  # Each tile checks itself.
    assert (session.stats().compiles, session.stats().cpu_runs) == (1, 1)
