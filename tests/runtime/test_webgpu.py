"""Real device memory and graph capture, on WebGPU. `make test-webgpu` sets up a device for it."""

import warnings

import numpy as np
import onnxruntime as ort
import pytest

import dynshape
from dynshape._errors import DynshapeWarning
from dynshape._runtime.device import Device, DeviceArray
from dynshape._runtime.runner import Runner
from tests.runtime.kit import CPU, WEBGPU, Rig, need, options, parse, together
from tests.state import test_slots as slots
from tests.state.decoders import Chat, decoder

CAPTURE = {"enableGraphCapture": True}
ENTRY = {"ep.webgpuexecutionprovider.enableGraphCapture": "1"}
MIXING = "g (float[n, 4] x) => (float[n, 4] y) { e = Exp(x) y = Softmax<axis=0>(e) }"


@pytest.fixture(autouse=True)
def webgpu():
    need(WEBGPU)


@pytest.mark.parametrize(("settings", "entries"), [({}, {}), (CAPTURE, {}), ({}, ENTRY)])
def test_four_threads_of_mixed_sizes_get_right_answers(settings, entries):
    model = parse(MIXING).SerializeToString()
    plain = ort.InferenceSession(model, options(intra_op_num_threads=1), [CPU])
    session = dynshape.InferenceSession(
        model, options(entries), [(WEBGPU, settings)], dims={"n": [4, 8, 16]}, max_loaded=2
    )

    def work(seed):
        random = np.random.default_rng(seed)
        for size in random.integers(1, 17, 12):
            feeds = {"x": random.standard_normal((size, 4), np.float32)}
            np.testing.assert_allclose(session.run(None, feeds), plain.run(None, feeds), atol=1e-4)

    together(4, work)
    assert {name for each in session.stats().buckets for name in each.placement} == {WEBGPU}


def test_a_captured_bucket_keeps_its_capture():
    compiled = Rig(parse(MIXING), (WEBGPU, CAPTURE)).serve(4)
    ones = {"x": np.ones((4, 4), np.float32)}
    assert compiled.session._sess.is_webgpu_graph_capture_enabled()
    np.testing.assert_allclose(compiled.run(["y"], ones, None)[0], 0.25)


HARD_TO_CAPTURE = {
    "a node on the CPU": "g (float[n] x) => (float[n] y) { h = Relu(x) y = Softsign(h) }",
    "an echo": "g (float[n] x) => (float[n] y, float[n] x) { y = Relu(x) }",
    "a copy at the end": """g (float[n] x) => (float[1, n] y) <int64[1] first = {0}> {
        h = Exp(x) y = Unsqueeze(h, first) }""",
    "a state that must be cleared": """g (float[n, 1, 1] x, int32[1] lengths)
        => (float[1, 1, 1] y) <float[1, 4, 1] w = {0.5, 0.9, 0.8, 0.4}> {
        all, y = LSTM<hidden_size=1>(x, w, w, , lengths) }""",
    "a value that the host reads": """g (float[n] x, float high) => (float[n] y) {
        y = Clip(x, , high) }""",
}


@pytest.mark.parametrize("name", HARD_TO_CAPTURE)
def test_a_replay_is_never_stale(name):
    rig = Rig(parse(HARD_TO_CAPTURE[name]), (WEBGPU, CAPTURE))
    warnings.filterwarnings("ignore", ".*runs without capture", DynshapeWarning)
    compiled = rig.serve(4)
    plain = ort.InferenceSession(rig.model.source, options(intra_op_num_threads=1), [CPU])
    feeds = {
        name: np.asarray(x / 3 - 0.1 if x.dtype.kind == "f" else x + 2)
        for name, x in rig.feeds(4).items()
    }
    np.testing.assert_allclose(compiled.run(["y"], feeds, None), plain.run(["y"], feeds), 1e-4)


def test_a_bucket_that_cannot_be_captured_says_so():
    rig = Rig(parse(HARD_TO_CAPTURE["a node on the CPU"]), WEBGPU, options(ENTRY))
    with pytest.warns(DynshapeWarning, match="n=4 runs without capture.*on the CPU"):
        rig.serve(4)


@pytest.mark.parametrize("in_place", [True, False])
def test_an_array_on_the_device_is_read_and_written_by_corners(in_place):
    backend, random = Rig(provider=WEBGPU).backend, np.random.default_rng(0)
    backend._device.in_place = in_place
    shape, dtype = (2, 3, 5, 4), np.dtype(np.float32)
    ours, expected = backend.zeros(shape, dtype), np.zeros(shape, dtype)
    assert isinstance(ours, DeviceArray)
    for _ in range(12):
        corner = tuple(
            slice(*sorted(random.integers(0, n + 1, 2))) if random.random() < 0.4 else slice(None)
            for n in shape
        )
        np.testing.assert_array_equal(ours[corner], expected[corner])
        ours[corner] = expected[corner] = random.standard_normal(expected[corner].shape, dtype)
    np.testing.assert_array_equal(ours[()], expected)


@pytest.mark.parametrize("settings", [{}, CAPTURE])
def test_a_bucket_is_fed_arrays_that_lie_on_the_device(settings):
    rig = Rig(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), (WEBGPU, settings))
    compiled = rig.serve(4)
    for value in (1, 2):
        array = rig.backend.zeros((4,), np.dtype(np.float32))
        array[(slice(1, 3),)] = value
        assert compiled.run(["y"], {"x": array}, None)[0].tolist() == [0, -value, -value, 0]


@pytest.mark.parametrize("settings", [{}, CAPTURE])
def test_a_token_moves_as_many_bytes_late_in_a_stream_as_early(monkeypatch, settings):
    def counted(owner, name, host_arrays):
        def count(*arguments):
            result = real(*arguments)
            arrays = host_arrays(result, *arguments)
            arrays = [each for each in arrays if isinstance(each, np.ndarray)]
            masks = [x for x in arrays if x.dtype.kind != "f" and x.size >= 1000]
            moved.append(sum(x.nbytes for x in arrays) - sum(x.nbytes for x in masks))
            return result

        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, count)

    moved = []
    counted(Runner, "run", lambda results, _, names, feeds, options: [*feeds.values(), *results])
    counted(Device, "apply", lambda result, _, op, dtype, feeds, *to: [*feeds.values(), result])
    counted(Device, "upload", lambda _, device, array, value: [array])
    counted(Device, "download", lambda array, *_: [array])
    providers = [(WEBGPU, settings | {"enableInt64": True})]
    _, chat = Chat.on(
        decoder(), dims={"batch": 1, "seq": [1, 256], "total": 1280}, providers=providers
    )

    def bytes_of_a_token():
        chat.say(1)
        moved.clear()
        chat.say(1)
        return sum(moved)

    chat.say(99)
    early = bytes_of_a_token()
    chat.say(799)
    assert bytes_of_a_token() == early < min(each.nbytes for each in chat.state.values()) / 4


def test_slots_in_the_memory_of_the_device():
    warnings.simplefilter("ignore", DynshapeWarning)  # Of nodes on the CPU, and of the NaN.
    source = slots.SOURCE
    session = dynshape.InferenceSession(
        source, options(), [need(WEBGPU)], dims=slots.DIMS, merge=True
    )
    assert slots.random_events(session, source, seed=1, events=25, tolerance=1e-2) > 2
    (chat,) = slots.chats_after(session, source, [3], tolerance=1e-2)
    assert not any(isinstance(x.memory.array, np.ndarray) for x in chat.stream._cells.values())
