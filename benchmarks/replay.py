"""The adaptive policy replayed on recorded sizes, beside the best buckets in hindsight.

Nothing is compiled or run: a compile takes a given time, and a run what a curve says.
"""

import argparse
import csv
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import dynshape
from dynshape._config.buckets import ladder
from dynshape._serve.learner import MOST_LOADED, Learner, Space

COMPILE_SECONDS = (0.1, 0.3, 1, 3, 10, 30, 85)


@dataclass(frozen=True)
class Traffic:
    """`seconds` of a bucket are fitted to MiniLM, PP-OCR's detector and wav2vec2 on two cores."""

    name: str
    maxima: tuple
    multiple: int
    seconds: object

    def read(self):
        with (Path(__file__).parent / "traffic" / f"{self.name}.csv").open() as file:
            names, *rows = csv.reader(file)
        return names, [tuple(map(int, row)) for row in rows]


TRAFFIC = [
    Traffic("text", (512,), 1, lambda n: 1e-3 + 1.7e-4 * n + 1.7e-7 * n * n),
    Traffic("ocr", (3200, 3200), 32, lambda height, width: 5e-3 + 4e-7 * height * width),
    Traffic("audio", (480_000,), 1, lambda n: 0.03 + 6.5e-6 * n + 4e-12 * n * n),
]


def adaptive(requests, seconds, price, maxima, capacity=MOST_LOADED):
    """All the time that compiles and runs take, and the graphs in the order of their compiles."""
    # The policy knows only the elements of a bucket, and has to learn the rest from its runs.
    learner = Learner(Space([True] * len(maxima), maxima, None, math.prod), capacity)
    loaded, compiled, total = set(), [], 0.0

    def compile_(bucket, victim):
        loaded.discard(victim)
        loaded.add(bucket)
        compiled.append(bucket)
        learner.timings.compiles.append(price)

    for need in requests:
        learner.expect(need)
        parts = learner.way(need, loaded)[1]
        if not parts or learner.loses_more_than_a_compile(need, parts, len(loaded)):
            bucket = next(learner.covers(need))
            full = len(loaded) >= capacity
            compile_(bucket, learner.spare(loaded | {bucket}, keep=bucket) if full else None)
        bucket = learner.way(need, loaded)[1][0].bucket
        total += seconds(*bucket)
        due = learner.served(need, seconds(*bucket), learner.work(bucket), 1)
        if due and (better := next(learner.tighter(loaded), None)):
            compile_(*better)
    return total + price * len(compiled), compiled


def fixed(requests, seconds, buckets):
    """The time of the runs, and how many of the buckets they use."""
    buckets, distinct = np.array(sorted(buckets, key=math.prod)), sorted(set(requests))
    first = (buckets[None] >= np.array(distinct)[:, None]).all(axis=2).argmax(axis=1)
    used = dict(zip(distinct, map(tuple, buckets[first].tolist()), strict=True))
    return sum(seconds(*used[need]) for need in requests), len(set(used.values()))


def grid(sizes):
    return np.stack(np.meshgrid(*sizes), -1).reshape(-1, len(sizes)).tolist()


def compare(traffic, repeats):
    names, once = traffic.read()
    requests, columns = once * repeats, dict(zip(names, zip(*once, strict=True), strict=True))
    tuned = [
        dynshape.tune(columns, buckets=count, multiple_of=traffic.multiple).dims.values()
        for count in (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
    ]
    hindsight = [fixed(requests, traffic.seconds, grid(list(dims))) for dims in tuned]
    ladders = fixed(requests, traffic.seconds, grid([ladder(most) for most in traffic.maxima]))
    for price in COMPILE_SECONDS:
        best = min(runs + price * count for runs, count in hindsight)
        row = {"traffic": traffic.name, "requests": len(requests), "compile, s": price}
        for side, maxima in (("adaptive", traffic.maxima), ("no maxima", [math.inf] * len(names))):
            total, compiled = adaptive(requests, traffic.seconds, price, maxima)
            row |= {side: round(total / best, 2), f"{side}, graphs": len(compiled)}
        yield row | {"auto": round((ladders[0] + price * ladders[1]) / best, 2)}


def plot(rows, path):
    from matplotlib.figure import Figure

    figure = Figure((9, 3), layout="constrained")
    panels = figure.subplots(1, len(TRAFFIC), sharey=True)
    for axes, traffic in zip(panels, TRAFFIC, strict=True):
        own = [row for row in rows if row["traffic"] == traffic.name]
        for side in ("adaptive", "no maxima", "auto"):
            axes.loglog([row["compile, s"] for row in own], [row[side] for row in own], label=side)
        axes.axhline(2, color="silver", linestyle=":")
        axes.set(title=traffic.name, xlabel="seconds for a compile")
        axes.set_yticks([1, 2, 5, 10, 20], map(str, [1, 2, 5, 10, 20]))
    panels[0].set_ylabel("time over the best in hindsight")
    panels[0].legend()
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    from tables import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="of the 300 requests")
    parser.add_argument("--plot", metavar="IMAGE")
    args = parser.parse_args()
    rows = [row for traffic in TRAFFIC for row in compare(traffic, args.repeats)]
    print_table("Compiling and running, over the best fixed buckets", rows)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
