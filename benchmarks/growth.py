"""Default settings on requests of random batch, height and width: graphs, memory and threads."""

import argparse
import multiprocessing
import time
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime as ort
import psutil
from tables import print_table

import dynshape
import dynshape._session.compiling  # A session would import it on first use, which is not measured.
from dynshape._runtime.compiling import Backend

NETWORK = """<ir_version: 9, opset_import: ["" : 18]>
g (float[b, 3, h, w] x) => (float[b, 16, 1, 1] y) {
    c = Conv<pads = [1, 1, 1, 1]>(x, first)
    d = Relu(c)
    e = Conv<pads = [1, 1, 1, 1]>(d, second)
    y = GlobalAveragePool(e)
}"""

SIDES = {
    "onnxruntime": (None, 0),
    "dynshape": ({}, 0),
    "max_loaded=4": ({"max_loaded": 4}, 0),
    "each compile 2 s longer": ({}, 2),
    '"auto"': ({"dims": dict.fromkeys("bhw", "auto")}, 0),
}


def network():
    model, rng = onnx.parser.parse_model(NETWORK), np.random.default_rng(0)
    for name, channels in (("first", 3), ("second", 16)):
        weights = rng.standard_normal((16, channels, 3, 3), np.float32) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model.SerializeToString()


def slow_down(delay):
    compile_ = Backend.compile

    def slowly(self, job):
        time.sleep(delay)
        compiled = compile_(self, job)
        return replace(compiled, seconds=compiled.seconds + delay)

    Backend.compile = slowly


def serve(side, count):
    """In a process of its own, so that its memory is its own."""
    (keywords, delay), process, rng = SIDES[side], psutil.Process(), np.random.default_rng(0)
    slow_down(delay)
    before, memory, threads, answers = process.memory_info().rss, 0, 0, []
    began = time.perf_counter()
    ours = keywords is not None
    session = (
        dynshape.InferenceSession(network(), **keywords)
        if ours
        else ort.InferenceSession(network())
    )
    for batch, height, width in rng.integers([1, 16, 16], [9, 257, 257], (count, 3)):
        answers += session.run(None, {"x": rng.random((batch, 3, height, width), np.float32)})
        memory, threads = (
            max(memory, process.memory_info().rss),
            max(threads, process.num_threads()),
        )
    row = {"side": side, "seconds": round(time.perf_counter() - began, 1)}
    row |= {"MB added": (memory - before) >> 20, "threads": threads}
    return row | ({"compiles": session.stats().compiles} if ours else {}), np.concatenate(answers)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=300)
    parser.add_argument("--only", nargs="+", choices=[*SIDES][1:], default=[*SIDES][1:])
    args = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = [pool.apply(serve, (side, args.requests)) for side in ("onnxruntime", *args.only)]
    for _, answers in results:
        np.testing.assert_allclose(answers, results[0][1], atol=1e-3)
    print_table(f"{args.requests} requests", [row for row, _ in results])


if __name__ == "__main__":
    main()
