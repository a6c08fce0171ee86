"""Piper's vocoder through one graph of 256 frames, beside a dynamic session.

Each row is measured in a process of its own, so that its peak memory is its own. Linux only.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from tables import print_table

import dynshape

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
BUCKET, CHANNELS = 256, 192


def cut_out_vocoder(voice, path):
    """The nodes from the decoder's first convolution to the audio."""
    model = onnx.load(voice)
    first = next(node for node in model.graph.node if node.name.startswith("/dec/"))
    latent = first.input[0]
    shape = [1, CHANNELS, "frames"]
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(latent, 1, shape))
    onnx.save(onnx.utils.Extractor(model).extract_model([latent], ["output"]), path)


def opened(path, threads, tiled):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if tiled:
        return dynshape.InferenceSession(path, options, dims={"frames": BUCKET})
    return ort.InferenceSession(path, options)


def request(session, frames):
    latent = np.random.default_rng(0).normal(0, 1, (1, CHANNELS, frames)).astype(np.float32)
    return {session.get_inputs()[0].name: latent}


def timed(session, feeds, clock):
    start = clock()
    (audio,) = session.run(None, feeds)
    return clock() - start, audio


def side_by_side(path, threads, clock, frames, rounds):
    """The two sessions take turns, so that a change in the machine's load reaches both."""
    dynamic, tiled = (opened(path, threads, each) for each in (False, True))
    feeds = request(dynamic, frames)
    (_, expected), (_, got) = timed(dynamic, feeds, clock), timed(tiled, feeds, clock)
    times = [[timed(each, feeds, clock)[0] for each in (dynamic, tiled)] for _ in range(rounds)]
    return {
        "frames": frames,
        "dynamic, s": round(statistics.median(each for each, _ in times), 2),
        "tiled, s": round(statistics.median(each for _, each in times), 2),
        "ratio": round(statistics.median(ours / theirs for theirs, ours in times), 2),
        "tiles": tiled.stats().buckets[0].runs // (rounds + 1),
        "compiles": tiled.stats().compiles,
        "error": f"{np.abs(got - expected).max():.0e}",
    }


def alone(path, threads, clock, frames, tiled):
    session = opened(path, threads, tiled)
    session.run(None, request(session, BUCKET))
    seconds, _ = timed(session, request(session, frames), clock)
    return {
        "session": "tiled" if tiled else "dynamic",
        "frames": frames,
        "ms a frame": round(1000 * seconds / frames, 2),
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voice", nargs="?", help="a Piper voice; one is downloaded if left out")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--frames", type=int, nargs="*", default=[1000, 3000, 10_000])
    args = parser.parse_args()
    if not args.voice:
        from huggingface_hub import hf_hub_download

        args.voice = hf_hub_download(*VOICE)
    clock = time.process_time if args.threads == 1 else time.perf_counter
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "vocoder.onnx")
        in_new_process(cut_out_vocoder, args.voice, path)
        print(f"frames: {dynshape.analyze(path, {'frames': BUCKET}).splitting['frames']}")
        setup = path, args.threads, clock
        print_table("Time", [in_new_process(side_by_side, *setup, 1000, args.rounds)])
        runs = [(frames, True) for frames in args.frames] + [(n, False) for n in args.frames[:2]]
        print_table("Growth", [in_new_process(alone, *setup, *each) for each in runs])


if __name__ == "__main__":
    main()
