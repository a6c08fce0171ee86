"""RapidOCR on made-up pages of many sizes, under `dynshape.install()` with no settings.

Each side runs in a new process, whose peak memory is reported. Needs the `libraries` extra.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import cv2
import numpy as np
from rapidocr import RapidOCR
from tables import print_table

import dynshape

TEXT = "static shapes are fast but padding them exactly is the hard part of 42 models"
LINE_HEIGHT = 90


def pages(count):
    """From 300 to 1100 pixels high and 250 to 900 wide, with lines of different lengths."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        height, width = rng.integers(300, 1101), rng.integers(250, 901)
        page = np.full((height, width, 3), 255, np.uint8)
        for top in range(50, height - 20, LINE_HEIGHT):
            line = " ".join(rng.choice(TEXT.split(), rng.integers(1, width // 110 + 1)))
            cv2.putText(page, line, (15, top), cv2.FONT_HERSHEY_SIMPLEX, 0.9, (0, 0, 0), 2)
        yield page


def read(count, padded):
    sessions = dynshape.install() if padded else []
    started, reader = time.perf_counter(), RapidOCR(params={"Global.log_level": "error"})
    texts = [reader(page).txts for page in pages(count)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return texts, {
        "session": "dynshape" if padded else "onnxruntime",
        "seconds": round(time.perf_counter() - started, 1),
        "peak MB": round(peak / (1e6 if sys.platform == "darwin" else 1e3)),
        "compiles": sum(each.stats().compiles for each in sessions),
        "runs on the CPU": sum(each.stats().cpu_runs for each in sessions),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pages", type=int, default=50)
    count, sides = parser.parse_args().pages, []
    for padded in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            sides.append(process.submit(read, count, padded).result())
    (expected, theirs), (texts, ours) = sides
    same = sum(a == b for a, b in zip(texts, expected, strict=True))
    print_table(f"RapidOCR on {count} pages", [theirs, ours])
    print(
        f"\n{same} of {count} pages have the same text ({sum(len(x or ()) for x in texts)} lines). "
        f"Memory is {ours['peak MB'] / theirs['peak MB']:.2f} times onnxruntime's, and time "
        f"{ours['seconds'] / theirs['seconds']:.2f} times."
    )
    return int(same < count)


if __name__ == "__main__":
    sys.exit(main())
