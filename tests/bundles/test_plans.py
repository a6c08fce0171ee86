"""Every kind of plan works from a bundle as it does in a session, with no compile."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import dynshape
from dynshape import ConfigError, ShapeError, UnsafePaddingError
from tests.bundles.kit import DIMS, opened, shipped
from tests.bundles.test_other_languages import Program
from tests.models import (
    assert_same,
    centring,
    check,
    detector,
    encoder,
    floats,
    model,
    plain,
    tokens,
)
from tests.runtime.kit import CPU, OPENVINO, QNN, TOLERANCE, bytes_in, files_in, mlp, need
from tests.state import decoders
from tests.state import test_cross_attention as merged
from tests.state import test_slots as slots

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")


def assert_only_loaded(session, graphs):
    stats = session.stats()
    assert (stats.compiles, stats.cpu_runs, len(stats.buckets)) == (0, 0, graphs)


def test_buckets_and_cuts(tmp_path):
    session, oracle = shipped(encoder(), tmp_path, dims=DIMS), plain(encoder())
    assert [x.name for x in session.get_inputs()] == [x.name for x in oracle.get_inputs()]
    for batch, length in (1, 3), (1, 9), (5, 16):
        check(session, oracle, tokens(batch, length))
    assert_only_loaded(session, 3)
    with pytest.raises(ShapeError, match="over its largest bucket, 16"):
        session.run(None, tokens(1, 17))
    check(pickle.loads(pickle.dumps(session)), oracle, tokens(2, 5))


def test_listed_buckets_from_tune(tmp_path):
    traffic = {"batch": [1, 1, 4], "seq": [9, 12, 3]}
    session = shipped(centring(), tmp_path, dims=dynshape.tune(traffic, buckets=2, joint=True))
    for shape in (1, 11), (4, 2):
        check(session, plain(centring()), {"x": floats(*shape)})
    assert [*map(dict, (x.sizes for x in session.stats().buckets))] == [
        {"batch": 1, "seq": 12},
        {"batch": 4, "seq": 3},
    ]


@pytest.mark.parametrize("setting", ["auto:24", "adaptive:24"])
def test_a_ladder_uses_only_the_rungs_that_were_built(tmp_path, setting):
    source = model("g (float[n] x) => (float[m,3] y) { y = Reshape(x, s) }", s=np.array([-1, 3]))
    session = shipped(source, tmp_path, dims={"n": setting})
    for size in range(3, 25, 3):
        check(session, plain(source), {"x": floats(size)})
    assert not session.stats().compiles


def test_merging(tmp_path):
    session = shipped(encoder(), tmp_path, dims=DIMS, merge=True)
    requests = [tokens(1, length) for length in (3, 5, 2, 4)]
    for feeds, results in zip(requests, session.run_many(None, requests), strict=True):
        assert_same(results, plain(encoder()).run(None, feeds))
    assert sum(bucket.runs for bucket in session.stats().buckets) < len(requests)


def test_tiles(tmp_path):
    source = model(
        """g (float[1,1,n] x) => (float[1,1,n] y) {
            a = Conv<pads = [1, 1]>(x, k)  b = Relu(a)  y = Conv<pads = [1, 1]>(b, k) }""",
        k=(1, 1, 3),
    )
    check(
        session := shipped(source, tmp_path, dims={"n": 16}), plain(source), {"x": floats(1, 1, 99)}
    )
    assert_only_loaded(session, 1)


def test_tiles_that_share_their_statistics(tmp_path):
    source = model(
        """g (float[1,1,n] x) => (float[1,1,n] y) {
            mean = GlobalAveragePool(x)  centred = Sub(x, mean)  a = Conv<pads = [1, 1]>(centred, k)
            peak = GlobalMaxPool(a)  b = Mul(a, peak)  y = Conv<pads = [1, 1]>(b, k) }""",
        k=(1, 1, 3),
    )
    session = shipped(source, tmp_path, dims={"n": 32})
    for size in (99, 20):
        check(session, plain(source), {"x": floats(1, 1, size)})
    assert_only_loaded(session, 3)


def test_stages(tmp_path):
    sizes = dict.fromkeys(dynshape.analyze(detector()).buckets, 16)
    session = shipped(detector(), tmp_path, dims=sizes)
    check(session, plain(detector()), {"image": floats(1, 3, 9, 12)})
    assert "cpu-0.onnx" in {path.name for path in (tmp_path / "moved").iterdir()}
    assert session.stats().buckets and not session.stats().compiles


def test_a_chat_with_a_prompt_in_pieces(tmp_path):
    source = decoders.decoder()
    session = shipped(source, tmp_path, dims=decoders.DIMS, state="auto")
    chat = decoders.Chat(session.stream(), plain(source))
    for count in (19, 1, 3, 1):
        chat.say(count)
    assert_only_loaded(session, 2)


def test_streams_that_share_runs(tmp_path):
    source, dims = decoders.decoder(), {"batch": [1, 4], "seq": [1, 8], "total": 48}
    session = shipped(source, tmp_path, dims=dims, merge=True)
    assert slots.together(session, slots.chats_after(session, source, (3, 11, 1))) == 1
    assert not session.stats().compiles and not session.stats().cpu_runs


def test_a_model_with_fixed_shapes(tmp_path):
    source = model("g (float[2] x, float k) => (float[2] y, float z) { y = Mul(x, k) z = Neg(k) }")
    feeds = {"x": floats(2), "k": np.array(3, np.float32)}
    check(shipped(source, tmp_path), plain(source), feeds)
    check(Program(tmp_path / "moved"), plain(source), feeds)


def test_branches_with_state(tmp_path):
    source = merged.MERGED[0]
    stream = (session := shipped(source, tmp_path, dims=merged.DIMS, state="auto")).stream()
    for feeds, y, _ in merged.steps(plain(source), (3, 1, 1), floats(2, 5, 4)):
        assert_same(stream.run(None, feeds), [y])
    assert_only_loaded(session, 2)


def test_ordinary_requests_that_need_a_case_of_their_own(tmp_path):
    source = model("g (float[b,n] x) => (float y) { s = Squeeze(x) y = ReduceSum<keepdims=0>(s) }")
    session = shipped(source, tmp_path, dims={"b": [1, 4], "n": 8})
    for shape in (3, 5), (1, 5):
        check(session, plain(source), {"x": floats(*shape)})
    assert_only_loaded(session, 2)


def test_a_request_that_needs_a_new_graph_is_refused(tmp_path):
    source = model("g (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
    with pytest.raises(ShapeError, match="No graph"):
        shipped(source, tmp_path, dims={"n": 8}).run(None, {"a": floats(3), "b": floats(1)})


def test_the_cpu_is_used_only_with_a_fallback(tmp_path):
    source = model(
        """g (float[1,1,n,4] x) => (float[1,1,n,4] y) {
            k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)
            w = Softmax(s)  y = MatMul(w, x) }"""
    )
    x = floats(1, 1, 3, 4)
    x[0, 0, 0, 0] = np.nan
    with pytest.raises(UnsafePaddingError, match="fallback=True"):
        shipped(source, tmp_path / "a", dims={"n": 8}).run(None, {"x": x})
    check(
        session := shipped(source, tmp_path / "b", dims={"n": 8}, fallback=True),
        plain(source),
        {"x": x},
    )
    assert session.stats().cpu_runs == 1


def test_plain_padding_keeps_its_values(tmp_path):
    session = shipped(centring(), tmp_path, dims={0: 1, 1: 4}, padding="plain", pad_values={"x": 5})
    _, mean = session.run(None, {"x": np.ones((1, 2), np.float32)})
    assert mean.item() == 3


@pytest.mark.parametrize(
    "keywords",
    [{"dims": {0: 4}}, {"merge": True}, {"overflow": "grow"}, {"padding": "plain"}],
    ids=lambda keywords: next(iter(keywords)),
)
def test_the_settings_of_the_build_cannot_be_changed(tmp_path, keywords):
    dynshape.build(centring(), tmp_path / "b", dims={0: 1, 1: 4})
    with pytest.raises(ConfigError, match=f"{next(iter(keywords))} cannot be changed"):
        opened(tmp_path / "b", **keywords)


@pytest.mark.parametrize(("width", "layers"), [(512, 2), (100, 30)])
def test_eight_buckets_hold_the_weights_once(tmp_path, width, layers):
    source = mlp(width=width, layers=layers).SerializeToString()
    bundle = dynshape.build(source, tmp_path / "b", dims={0: [*range(1, 9)]}, fallback=True)
    assert len(bundle.graphs) == 8 and bytes_in(tmp_path / "b") < 1.2 * len(source)
    check(opened(tmp_path / "b"), plain(source), {"x": floats(3, width)})


DEVICE = """
import sys
sys.modules["onnx"] = None
import dynshape, numpy as np

session = dynshape.InferenceSession(sys.argv[1])
ids = np.arange(1, 10)[None]
np.save(sys.argv[2], session.run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})[0])
assert (session.stats().compiles, session.get_providers()[0]) == (0, sys.argv[3])
assert not {"dynshape._compile", "dynshape._model", "ml_dtypes", "tqdm"} & sys.modules.keys()

from dynshape._cli import main
assert main(["explain", sys.argv[1]]) == 0
"""


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_a_device_needs_neither_the_model_nor_onnx_and_writes_nothing(tmp_path, provider):
    (source := tmp_path / "model.onnx").write_bytes(encoder())
    dynshape.build(source, tmp_path / "built", None, [need(provider)], dims={0: 1, 1: 16})
    source.unlink()
    folder = (tmp_path / "built").rename(tmp_path / "moved")
    assert [*tmp_path.iterdir()] == [folder]
    before = files_in(folder)
    command = [sys.executable, "-c", DEVICE, folder, tmp_path / "y.npy", provider]
    assert provider in subprocess.check_output(command, text=True)
    ids = np.arange(1, 10)[None]
    wanted, _ = plain(encoder()).run(None, {"input_ids": ids, "attention_mask": ids * 0 + 1})
    assert_same([np.load(tmp_path / "y.npy")], [wanted], TOLERANCE[provider])
    assert files_in(folder) == before
