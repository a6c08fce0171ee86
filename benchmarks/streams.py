"""Serving a stream of requests in each of several ways, which take turns."""

import contextlib
import ctypes
import gc
import statistics
import time
from dataclasses import dataclass, field

import numpy as np
import psutil
from peers import ByHand, power_of_two, session
from workloads import text_stream

import dynshape

ROUNDS = 3


@dataclass
class Row:
    """`error` is the largest difference from the dynamic session; inf means another shape."""

    side: str
    cold: float
    megabytes: float | None
    error: float
    compiles: int = 0
    rounds: list = field(default_factory=list)

    def summary(self, baseline):
        latencies = np.median(self.rounds, axis=0) * 1e3
        totals, theirs = (np.sum(each.rounds, axis=1) for each in (self, baseline))
        return {
            "side": self.side,
            "cold s": round(self.cold, 1),
            "warm s": round(statistics.median(totals), 2),
            "ratio": round(statistics.median(totals / theirs), 2),
            "median ms": round(np.median(latencies), 1),
            "p99 ms": round(np.percentile(latencies, 99), 1),
            "compiles": self.compiles,
            "MB": self.megabytes and round(self.megabytes),
            "error": float(f"{self.error:.1g}"),
        }


def sides(work, provider):
    def by_hand(bucket, **more):
        def padded(dim, size):
            return bucket(size, work.maxima[dim]) if dim in work.maxima else size

        return lambda: ByHand(work.model, provider, padded, **more)

    def ours(dims):
        return lambda: dynshape.InferenceSession(work.model, None, [provider], dims=dims)

    result = {
        "dynamic session": lambda: session(work.model, provider),
        "pad to the maximum": by_hand(lambda size, most: most),
        "compile each shape": by_hand(lambda size, most: size, keep=1),
        "np.pad, powers of two": by_hand(power_of_two),
        "dynshape, auto": ours(work.dims),
    }
    if "sequence_length" in work.dims:
        traffic = {"sequence_length": [len(ids) for ids in text_stream()]}
        tuned = dynshape.tune(traffic, buckets=12, dims=work.dims).dims
        result["dynshape, 12 tuned"] = ours(tuned)
    return result


def measure(work, provider):
    servers, rows, expected = {}, {}, None
    for side, make in sides(work, provider).items():
        before, began = _megabytes(), time.perf_counter()
        server = servers[side] = make()
        results = [server.run(None, feeds)[0] for feeds in work.requests]
        cold, expected = time.perf_counter() - began, expected or results
        error = max(map(_error, results, expected))
        del results
        keeps_all = getattr(server, "keep", None) is None
        rows[side] = Row(side, cold, _megabytes() - before if keeps_all else None, error)
        if side.startswith("dynshape") and error > (1e-3 if "CPU" in provider else 0.5):
            raise SystemExit(f"{side} is wrong on {work.name}, by {error}.")
    for turn in range(ROUNDS):
        for side, server in servers.items():
            slow = turn and side in ("pad to the maximum", "compile each shape")
            time.sleep(0.5)  # Lets the last side's threads stop spinning.
            again = rows[side].rounds[0] if slow else [_warm(server, f) for f in work.requests]
            rows[side].rounds.append(again)
    for side, server in servers.items():
        ours = isinstance(server, dynshape.InferenceSession)
        rows[side].compiles = server.stats().compiles if ours else len(getattr(server, "seen", "1"))
    return [row.summary(rows["dynamic session"]) for row in rows.values()]


def _warm(server, feeds):
    if getattr(server, "keep", None):  # All of its sessions would not fit in memory.
        server.run(None, feeds)
    began = time.perf_counter()
    server.run(None, feeds)
    return time.perf_counter() - began


def _error(result, expected):
    return float(np.abs(result - expected).max()) if result.shape == expected.shape else np.inf


def _megabytes():
    gc.collect()
    with contextlib.suppress(AttributeError, OSError):  # Or one side frees what another held.
        ctypes.CDLL("libc.so.6").malloc_trim(0)
    memory = psutil.Process().memory_full_info()
    return getattr(memory, "pss", memory.uss) / 1e6
