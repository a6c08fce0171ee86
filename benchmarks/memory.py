"""The memory and speed of eight MiniLM buckets on the CPU, beside eight plain static sessions.

Memory is the growth of a new process's proportional set size (Linux only), after every bucket has
run. The resident size would count a shared page once for each bucket that maps it. Speed is
measured in one process, with the sides taking turns.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
from huggingface_hub import hf_hub_download

import dynshape

BUCKETS = [8, 16, 24, 32, 48, 64, 96, 128]


def feeds(length):
    ids = np.arange(1000, 1000 + length)[None]
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def plain(model, cache_dir):
    sessions = {}
    for length in BUCKETS:
        options = ort.SessionOptions()
        options.add_free_dimension_override_by_name("batch_size", 1)
        options.add_free_dimension_override_by_name("sequence_length", length)
        options.add_session_config_entry("session.force_spinning_stop", "1")
        sessions[length] = ort.InferenceSession(model, options, ["CPUExecutionProvider"])
    return lambda length: sessions[length].run(None, feeds(length))


def ours(model, cache_dir):
    dims = {"batch_size": 1, "sequence_length": BUCKETS}
    session = dynshape.InferenceSession(model, dims=dims, cache_dir=cache_dir)
    session.warmup()
    return lambda length: session.run(None, feeds(length))


def used():
    """Includes all of dynshape's files in /dev/shm, which take memory even where not mapped."""
    process = psutil.Process()
    mapped = [each for each in process.memory_maps() if each.path.startswith("/dev/shm/dynshape")]
    files = {file for each in mapped for file in Path(each.path).parent.iterdir()}
    unmapped = sum(file.stat().st_size for file in files) - sum(each.pss for each in mapped)
    return (process.memory_full_info().pss + unmapped) / 1e6


def footprint(make, model, cache_dir):
    before = used()
    run = make(model, cache_dir)
    for length in BUCKETS:
        run(length)
    return used() - before


def growth(model, requests):
    """The memory after each fifth of a stream of random sizes."""
    before, readings = used(), []
    run = ours(model, None)
    for lengths in np.array_split(np.random.default_rng(0).geometric(0.05, requests), 5):
        for length in lengths:
            run(min(length, BUCKETS[-1]))
        readings.append(used() - before)
    return readings


def speeds(runs, rounds):
    """For each side, the sum over the buckets of the median seconds of a run."""
    times = {(side, length): [] for side in runs for length in BUCKETS}
    for _ in range(rounds):
        for length in BUCKETS:
            results = []
            for side, run in runs.items():
                began = time.perf_counter()
                results += run(length)
                times[side, length].append(time.perf_counter() - began)
            np.testing.assert_allclose(results, [results[0]] * len(results), atol=1e-4)
    return {side: sum(statistics.median(times[side, n]) for n in BUCKETS) for side in runs}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20, help="runs of each bucket, for speed")
    parser.add_argument("--requests", type=int, default=10_000, help="length of the random stream")
    args = parser.parse_args()
    model = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")

    with tempfile.TemporaryDirectory() as cache:
        sides = {
            "eight plain sessions": (plain, model, None),
            "dynshape": (ours, model, None),
            "dynshape with cache_dir": (ours, model, cache),
        }
        memory = {side: in_new_process(footprint, *how) for side, how in sides.items()}
        speed = speeds({side: make(*rest) for side, (make, *rest) in sides.items()}, args.rounds)

    print("| | Memory | Ratio | One run of each bucket | Ratio |\n|---|---|---|---|---|")
    base = next(iter(sides))
    for side in sides:
        print(
            f"| {side} | {memory[side]:.0f} MB | {memory[side] / memory[base]:.2f} "
            f"| {speed[side] * 1e3:.0f} ms | {speed[side] / speed[base]:.2f} |"
        )
    if args.requests:
        readings = ", ".join(f"{mb:.0f}" for mb in in_new_process(growth, model, args.requests))
        print(f"\nMB after each fifth of {args.requests} requests of random sizes: {readings}")


if __name__ == "__main__":
    main()
