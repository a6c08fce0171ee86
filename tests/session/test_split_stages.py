"""The stages of a split model, each on its own terms."""

import pytest

import dynshape
from tests.rules.cases import Case
from tests.session.test_tiles import serve

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")

# The quantised LSTM takes its scale from the whole batch, so it runs on the host. ONNX does not
# know the shape of its result.
QUANTIZED_LSTM = Case(
    "float[b,n,2] x",
    """e = MatMul(x, float[2,2]); t = Transpose<perm=[1,0,2]>(e);
    l = com.microsoft.DynamicQuantizeLSTM<hidden_size=1>(t, int8[1,2,4], int8[1,1,4], float[1,8],
        "", "", "", "", [0.01], int8[1]{0}, [0.02], int8[1]{0});
    s = Squeeze(l, [1]); y = MatMul(s, float[1,2])""",
)


def test_a_size_that_repeats_a_dim_across_a_split_is_that_dim():
    requests = ({"b": b, "n": n} for b, n in [(1, 3), (4, 16), (2, 7), (3, 1)])
    stats = serve(QUANTIZED_LSTM, *requests, dims={"b": 4, "n": 16})
    assert [each.sizes for each in stats.buckets] == [{"b": 4, "n": 16}] * 2
    assert stats.cpu_runs == 0
    assert "from data" not in str(dynshape.analyze(QUANTIZED_LSTM.model.SerializeToString()))
