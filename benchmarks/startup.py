"""Time until four MiniLM buckets are ready: without a cache, on a cold one, and on a warm one.

Each start is a new process, timed from the session's construction until every bucket is loaded.
The buckets are run, and their answers checked, after the clock stops: where QNN is emulated, a
run says nothing about a real NPU.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

import dynshape
import dynshape._session.compiling  # A session would import it on first use, which is not measured.

DIMS = {"batch_size": 1, "sequence_length": [16, 32, 64, 128]}


def start(model, provider, cache_dir):
    ort.set_default_logger_severity(3)
    began = time.perf_counter()
    with dynshape.InferenceSession(model, None, [provider], dims=DIMS, cache_dir=cache_dir) as s:
        s.warmup(run=False)
        seconds = time.perf_counter() - began
        ids = np.arange(1000, 1011)[None]
        feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        expected = ort.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, feeds)
        np.testing.assert_allclose(s.run(None, feeds)[0], expected[0], atol=0.1)  # QNN uses fp16.
        return seconds, s.stats().compiles


def in_new_process(*arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(start, *arguments).result()


def measure(model, provider, rounds):
    """The median seconds of each kind of start, and the compiles of the last warm one."""
    times = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as cache:
            starts = [in_new_process(model, provider, folder) for folder in (None, cache, cache)]
        times.append([seconds for seconds, _ in starts])
    return *map(statistics.median, zip(*times, strict=True)), starts[-1][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", default=["QNN", "OpenVINO", "CPU"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    print("| Provider | No cache | Cold | Warm | Cold / warm | No cache / warm | Warm compiles |")
    print("|---|---|---|---|---|---|---|")
    for name in args.providers:
        provider = name.removesuffix("ExecutionProvider") + "ExecutionProvider"
        try:
            none, cold, warm, compiles = measure(model, provider, args.rounds)
        except dynshape.ProviderError as error:
            print(f"| {name} | skipped: {error} |")
            continue
        seconds = f"{none:.2f} s | {cold:.2f} s | {warm:.2f} s"
        print(f"| {name} | {seconds} | {cold / warm:.1f} | {none / warm:.1f} | {compiles} |")


if __name__ == "__main__":
    main()
