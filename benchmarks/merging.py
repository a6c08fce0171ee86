"""Real paragraphs through MiniLM, merged into few graphs, over the time of a dynamic session.

The first table is for a list of requests. The second is for threads that each call `run`.
The sides take turns, and their answers are checked.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnxruntime as ort
from peers import session
from tables import print_table
from workloads import minilm, text_feeds, text_stream

import dynshape

THREADS = 16
LONE_CALLS = 4


def ours(provider, entries, lengths, merge):
    settings = {"device_type": "CPU", "precision": "FP32"} if "OpenVINO" in provider else {}
    dims = {"batch_size": 1, "sequence_length": lengths}
    options = ort.SessionOptions()
    for entry in entries:
        options.add_session_config_entry(*entry)
    providers = [(provider, settings)]
    return dynshape.InferenceSession(minilm(), options, providers, dims=dims, merge=merge)


def one_at_a_time(server, requests):
    return [server.run(None, feeds)[0] for feeds in requests]


def merged(server, requests):
    return [states for (states,) in server.run_many(None, requests)]


def from_threads(server, requests):
    with ThreadPoolExecutor(THREADS) as pool:
        return [states for (states,) in pool.map(partial(server.run, None), requests)]


def in_sorted_batches(size, server, requests):
    lengths = [feeds["input_ids"].shape[1] for feeds in requests]
    order, results = np.argsort(lengths), {}
    for batch in np.array_split(order, range(size, len(order), size)):
        widths = {i: [(0, 0), (0, lengths[batch[-1]] - lengths[i])] for i in batch}
        feeds = {
            name: np.concatenate([np.pad(requests[i][name], widths[i]) for i in batch])
            for name in requests[0]
        }
        for index, states in zip(batch, server.run(None, feeds)[0], strict=True):
            results[index] = states[None, : lengths[index]]
    return [results[index] for index in range(len(requests))]


def compared(sides, requests, expected, rounds):
    """Each side is a way to serve and a session. Ratios are over the first."""
    rows, times = [], {name: [] for name in sides}
    for name, (serve, server) in sides.items():
        error = max(
            abs(a - b).max() for a, b in zip(serve(server, requests), expected, strict=False)
        )
        graphs = server.stats().compiles if isinstance(server, dynshape.InferenceSession) else None
        rows.append({"side": name, "graphs": graphs, "error": float(f"{error:.1g}")})
    for _ in range(rounds):
        for name, (serve, server) in sides.items():
            time.sleep(0.3)  # Lets the last side's threads stop spinning.
            began = time.perf_counter()
            serve(server, requests)
            times[name].append(time.perf_counter() - began)
    first = np.array(next(iter(times.values())))
    for row, own in zip(rows, times.values(), strict=True):
        row["seconds"] = round(statistics.median(own), 2)
        row["ratio"] = round(statistics.median(own / first), 3)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--texts", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flush-denormals", action="store_true", help="on every side")
    args = parser.parse_args()
    entries = [("session.set_denormal_as_zero", "1")] * args.flush_denormals
    requests = [text_feeds(ids) for ids in text_stream()[: args.texts]]
    packed, padded = (ours(args.provider, entries, 512, merge) for merge in (True, False))
    dynamic = session(minilm(), args.provider, entries=entries)
    compare = partial(compared, expected=one_at_a_time(dynamic, requests), rounds=args.rounds)
    sides = {
        "dynamic, one at a time": (one_at_a_time, dynamic),
        "dynamic, sorted batches of 8": (partial(in_sorted_batches, 8), dynamic),
        "dynshape, merged into 512": (merged, packed),
        "dynshape, merged into 128 and 512": (
            merged,
            ours(args.provider, entries, [128, 512], True),
        ),
    }
    print_table(f"A list of {len(requests)} texts", compare(sides, requests))
    few = requests[: 4 * THREADS]
    sides = {"merge=True": (from_threads, packed), "merge=False": (from_threads, padded)}
    print_table(f"{THREADS} threads on one graph of 512", compare(sides, few, rounds=1))
    sides = {"merge=False": (one_at_a_time, padded), "merge=True": (one_at_a_time, packed)}
    print_table("Lone calls on one graph of 512", compare(sides, requests[:LONE_CALLS]))


if __name__ == "__main__":
    main()
