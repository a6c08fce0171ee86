"""What dynshape adds: to a call, to a new shape, through its repairs, and to decoding."""

import contextlib
import statistics
import time

import numpy as np
import onnx
import onnxruntime as ort
from peers import ByHand, power_of_two, session
from workloads import decode, exported, minilm, text_feeds, text_stream

import dynshape

TRIVIAL = """
<ir_version: 8, opset_import: ["" : 17]>
g (int64[1, n] input_ids, int64[1, n] attention_mask, int64[1, n] token_type_ids)
    => (int64[1, n] y) { a = Add(input_ids, attention_mask)  y = Add(a, token_type_ids) }
"""

# dynshape turns this slow fusion off, which must not hide the cost of its repairs.
SAME_FUSIONS = "optimization.disable_specified_optimizers", "SkipLayerNormFusion"


def seconds(function, repeat=1):
    began = time.perf_counter()
    for _ in range(repeat):
        function()
    return (time.perf_counter() - began) / repeat


def side_by_side(ours, theirs, turns, repeat=1):
    """The median time of each, and the median ratio of neighbouring turns."""
    times = []
    for turn in range(turns):
        order = slice(None, None, 1 if turn % 2 else -1)
        times.append([seconds(side, repeat) for side in (ours, theirs)[order]][order])
    a, b = np.array(times).T
    return {
        "dynshape ms": float(f"{np.median(a) * 1e3:.3g}"),
        "peer ms": float(f"{np.median(b) * 1e3:.3g}"),
        "ratio": round(np.median(a / b), 3),
    }


def calls(folder, provider):
    model, feeds = onnx.parser.parse_model(TRIVIAL).SerializeToString(), text_feeds(range(77))
    ours = dynshape.InferenceSession(model, dims={"n": 128})
    theirs = ByHand(model, "CPUExecutionProvider", lambda dim, size: power_of_two(size, 512))
    np.testing.assert_array_equal(ours.run(None, feeds), theirs.run(None, feeds))
    times = side_by_side(lambda: ours.run(None, feeds), lambda: theirs.run(None, feeds), 30, 1000)
    rows = [{"case": "one call, against the np.pad wrapper", **times}]
    default, long = dynshape.InferenceSession(model), text_feeds(range(8 * 128 - 51))
    times = side_by_side(
        lambda: default.run(None, feeds), lambda: theirs.run(None, feeds), 30, 1000
    )
    rows.append({"case": "one call with the defaults", **times})
    merging = dynshape.InferenceSession(model, dims={"n": 128}, merge=True)
    times = side_by_side(
        lambda: merging.run(None, feeds), lambda: theirs.run(None, feeds), 30, 1000
    )
    rows.append({"case": "one call with merge=True", **times})
    times = side_by_side(
        lambda: ours.run(None, long), lambda: [theirs.run(None, feeds) for _ in range(8)], 30, 100
    )
    return [*rows, {"case": "8 chunks, against 8 calls of the wrapper", **times}]


def new_shapes(folder, provider):
    """Runs are stopped at once, so that the model's own time does not drown the difference."""
    stop, rows = ort.RunOptions(), []
    stop.terminate, stop.log_severity_level = True, 4
    clips = [{"input_values": np.ones((1, n), np.float32)} for n in range(40_000, 48_000, 80)]
    for name, model, size, requests in [
        ("MiniLM", minilm(), 128, [text_feeds(range(n)) for n in range(28, 128)]),
        ("wav2vec2", exported(folder, "wav2vec2_ts"), 48_000, clips),
    ]:
        ours = dynshape.InferenceSession(model, dims={0: 1, 1: size})
        ours.warmup()

        def stopped(feeds, ours=ours):
            began = time.perf_counter()
            with contextlib.suppress(ort.capi.onnxruntime_pybind11_state.Fail):
                ours.run(None, feeds, stop)
            return time.perf_counter() - began

        added = statistics.median(stopped(feeds) - stopped(feeds) for feeds in requests)
        rows.append({"case": f"a new shape, {name}", "added ms": round(added * 1e3, 3)})
    return rows


def repairs(folder, provider):
    rng, rows = np.random.default_rng(0), []
    clip = {"input_values": rng.standard_normal((1, 47_000), np.float32)}
    image = {"pixel_values": rng.standard_normal((1, 3, 200, 210), np.float32)}
    cases = [
        (f"MiniLM, {n} tokens", minilm(), {"sequence_length": n}, text_feeds(range(1000, 997 + n)))
        for n in (32, 128, 512)
    ]
    cases.append(("wav2vec2, 3 s", exported(folder, "wav2vec2_ts"), {"samples": 48_000}, clip))
    square = {"height": 224, "width": 224}
    cases.append(("ResNet-50, 224 x 224", exported(folder, "resnet50_ts"), square, image))
    for name, model, dims, feeds in cases:
        ours = dynshape.InferenceSession(model, None, [provider], dims=dims)
        theirs = ByHand(model, provider, dims.get, entries=[SAME_FUSIONS])
        expected = session(model, provider).run(None, feeds)[0]
        np.testing.assert_allclose(ours.run(None, feeds)[0], expected, atol=_tolerance(provider))
        theirs.run(None, feeds)
        turns = min(400, int(8 / seconds(lambda: theirs.run(None, feeds), 3)))  # noqa: B023
        times = side_by_side(lambda: ours.run(None, feeds), lambda: theirs.run(None, feeds), turns)  # noqa: B023
        rows.append({"case": f"{name}, against padding by hand", **times})
    return rows


def decoding(folder, provider):
    model = exported(folder, "gpt2_kv_ts")
    ours, theirs = dynshape.InferenceSession(model, None, [provider]), session(model, provider)
    began = time.perf_counter()
    tokens = list(decode(ours.run))
    cold = time.perf_counter() - began
    if "CPU" in provider and tokens != list(decode(theirs.run)):
        raise SystemExit("Decoding gives other tokens.")

    def rested(server):
        time.sleep(0.3)  # Lets the other side's threads stop spinning.
        return seconds(lambda: list(decode(server.run))) / 128 * 1e3

    a, b = np.array([[rested(ours), rested(theirs)] for _ in range(5)]).T
    return [
        {
            "case": "distilgpt2, each of 128 tokens, against a dynamic session",
            "dynshape ms": round(np.median(a), 1),
            "peer ms": round(np.median(b), 1),
            "ratio": round(np.median(a / b), 3),
            "cold s": round(cold, 1),
            "compiles": ours.stats().compiles,
        }
    ]


def tuning(folder, provider):
    lengths = np.array([len(ids) for ids in text_stream()])
    seen, unseen = np.array_split(lengths, 2)

    def waste(buckets, sizes):
        return round(np.take(buckets, np.searchsorted(buckets, sizes)).sum() / sizes.sum(), 3)

    def tuned(sizes):
        return dynshape.tune({"n": sizes.tolist()}, buckets=6, dims={"n": "auto:512"}).dims["n"]

    powers = [16, 32, 64, 128, 256, 512]
    return [
        {
            "padded over real tokens": name,
            "6 tuned": waste(tuned(given), on),
            "6 powers of two": waste(powers, on),
        }
        for name, given, on in [
            ("the whole stream", lengths, lengths),
            ("an unseen half", seen, unseen),
        ]
    ]


def compiles_only(folder, provider):
    """For an emulator, whose run times mean nothing."""
    shapes = len({len(ids) for ids in text_stream()})
    ours = dynshape.InferenceSession(minilm(), None, [provider], dims={1: "auto:512"}, max_loaded=1)
    total = seconds(lambda: ours.warmup(run=False))
    return [{"lengths": shapes, "compiles": ours.stats().compiles, "compile s": round(total, 1)}]


def _tolerance(provider):
    return 1e-3 if "CPU" in provider else 0.5  # OpenVINO computes in bfloat16 where it can.
