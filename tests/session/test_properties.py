import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from onnx import helper

import dynshape
from tests.models import assert_same, encoder, plain, tokens

DTYPES = st.sampled_from(["?", "b", "B", "h", "H", "i", "I", "q", "Q", "e", "f", "d", "U3"]).map(
    np.dtype
)


@given(
    arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=4)),
    st.data(),
)
def test_slicing_undoes_padding(x, data):
    if x.dtype.kind == "U":
        x = np.asarray(np.char.encode(x, "ascii", "replace")).astype(str).astype(object)
    dims = {
        f"d{axis}": size + data.draw(st.integers(int(size == 0), 3))
        for axis, size in enumerate(x.shape)
        if data.draw(st.booleans())
    }
    shape = [f"d{axis}" if f"d{axis}" in dims else size for axis, size in enumerate(x.shape)]
    kind = helper.np_dtype_to_tensor_dtype(x.dtype)
    ends = [[helper.make_tensor_value_info(name, kind, shape)] for name in "xy"]
    graph = helper.make_graph([helper.make_node("Identity", ["x"], ["y"])], "g", *ends)
    source = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    session = dynshape.InferenceSession(source.SerializeToString(), dims=dims)
    assert_same(session.run(None, {"x": x}), [x], tolerance=0)
    assert session.stats().buckets[0].sizes == dims


class AnyOrder(RuleBasedStateMachine):
    """Requests, errors and evictions, in any order, against plain onnxruntime."""

    oracle = plain(encoder())

    def __init__(self):
        super().__init__()
        dims = {"batch_size": [1, 3], "sequence_length": [4, 8, 12]}
        self.session = dynshape.InferenceSession(encoder(), dims=dims, max_loaded=2)
        self.kept = []

    @rule(batch=st.integers(0, 7), length=st.integers(1, 12), holes=st.integers(0, 2**12))
    def request(self, batch, length, holes):
        feeds = tokens(batch, length)
        feeds["attention_mask"][...] = holes >> np.arange(length) & 1
        results = self.session.run(None, feeds)
        assert_same(results, self.oracle.run(None, feeds), tolerance=2e-3)
        self.kept.append((results, [result.copy() for result in results]))

    @rule(length=st.integers(13, 600))
    def too_long(self, length):
        with pytest.raises(dynshape.ShapeError):
            self.session.run(None, tokens(1, length))

    @rule(length=st.integers(1, 12))
    def unknown_token(self, length):
        with pytest.raises(Exception, match="out of data bounds"):
            self.session.run(None, tokens(3, length) | {"input_ids": np.full((3, length), 100)})

    @rule()
    def warm_up(self):
        self.session.warmup()

    @invariant()
    def earlier_results_stand(self):
        for results, copies in self.kept:
            assert_same(results, copies, tolerance=0)
        assert self.session.stats().runs == len(self.kept)

    @invariant()
    def few_buckets_are_loaded(self):
        assert sum(bucket.loaded for bucket in self.session.stats().buckets) <= 2


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=15, stateful_step_count=25)
