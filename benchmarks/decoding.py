"""The time of one token of a decoder, in a context of 1024, over that of a dynamic session.

The sides take turns of a few tokens, and go on from there, so no request repeats a shape.
A folder from onnxruntime-genai's builder is also run by that library, if it is installed.
"""

import argparse
import importlib.util
import json
import time
from pathlib import Path

import numpy as np
import onnxruntime
from tables import print_table

import dynshape

CONTEXT, PIECE, TURN = 1024, 64, 16
DIMS = {"input_ids:0": 1, "input_ids:1": [1, PIECE], "attention_mask:1": CONTEXT}
PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "openvino": [("OpenVINOExecutionProvider", {"device_type": "CPU", "precision": "FP32"})],
}


class Side:
    """Steps through `session.run`, or through a stream, from a copy of this cache."""

    def __init__(self, session, cache, streamed=False):
        self.session, self.cache = session, {name: x.copy() for name, x in cache.items()}
        self.stream = session.stream(cache) if streamed else None
        self.length = next(iter(cache.values())).shape[2]
        self.inputs = {each.name for each in session.get_inputs()}
        self.outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]

    def step(self, tokens):
        start, self.length = self.length, self.length + len(tokens)
        feeds = {"input_ids": tokens[None], "attention_mask": np.ones((1, self.length), np.int64)}
        if "position_ids" in self.inputs:
            feeds["position_ids"] = np.arange(start, self.length)[None]
        if self.stream:
            return self.stream.run(["logits"], feeds)[0][0, -1]
        logits, *presents = self.session.run(self.outputs, feeds | self.cache)
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits[0, -1]


class GenAI:
    def __init__(self, folder, prompt, threads):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        if threads:
            options = {"session_options": {"intra_op_num_threads": threads}}
            config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model = genai.Model(config)
        parameters = genai.GeneratorParams(self.model)
        parameters.set_search_options(max_length=CONTEXT)
        self.generator = genai.Generator(self.model, parameters)
        self.generator.append_tokens(prompt)

    def step(self, tokens):
        self.generator.append_tokens(tokens)
        return self.generator.get_logits()[0, -1]


def empty_cache(session):
    """A width that is not declared is taken to be 64, as in SmolLM2."""
    return {
        each.name: np.zeros((1, each.shape[1], 0, 64 if isinstance(width, str) else width), "f")
        for each in session.get_inputs()
        for width in each.shape[3:]
    }


def measure(path, provider, past, rounds, cpu_time):
    def options():
        each = onnxruntime.SessionOptions()
        each.log_severity_level, each.intra_op_num_threads = 3, int(cpu_time)
        return each

    def ours():
        return dynshape.InferenceSession(file, options(), providers, dims=DIMS, state="auto")

    file, providers = str(path / "model.onnx" if path.is_dir() else path), PROVIDERS[provider]
    tokens = np.random.default_rng(0).integers(1000, 2000, CONTEXT)
    start = past - rounds * TURN // 2
    dynamic = onnxruntime.InferenceSession(file, options(), providers)
    prompted = Side(dynamic, empty_cache(dynamic))
    prompted.step(tokens[: start - 1])
    sides = {
        "dynamic session": prompted,
        "stream": Side(ours(), prompted.cache, streamed=True),
        "run": Side(ours(), prompted.cache),
    }
    is_genai = (path / "genai_config.json").exists() and provider == "cpu"
    if is_genai and importlib.util.find_spec("onnxruntime_genai"):
        sides["onnxruntime-genai"] = GenAI(path, tokens[: start - 1], int(cpu_time))
    first = {name: side.step(tokens[start - 1 : start]) for name, side in sides.items()}
    clock, seconds = time.process_time if cpu_time else time.perf_counter, []
    for at in range(start, start + rounds * TURN, TURN):
        seconds.append([])
        for side in sides.values():
            time.sleep(0 if cpu_time else 0.2)  # For the last side's threads to stop spinning.
            began = clock()
            for index in range(at, at + TURN):
                side.step(tokens[index : index + 1])
            seconds[-1].append((clock() - began) / TURN)
    seconds = np.array(seconds)
    for name, own in zip(sides, seconds.T, strict=True):
        yield {
            "past": past,
            "side": name,
            "ms": f"{np.median(own) * 1e3:.1f}",
            "tokens/s": f"{1 / np.median(own):.0f}",
            "ratio": f"{np.median(own / seconds[:, 0]):.2f}",
            "error": f"{abs(first[name] - first['dynamic session']).max():.0e}",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files, or folders with a model.onnx")
    parser.add_argument("--provider", choices=PROVIDERS, default="cpu")
    parser.add_argument("--past", nargs="+", type=int, default=[100, 900])
    parser.add_argument("--rounds", type=int, choices=range(1, 12), default=7)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    args = parser.parse_args()
    for path in args.models:
        rows = [
            row
            for past in args.past
            for row in measure(path, args.provider, past, args.rounds, args.cpu_time)
        ]
        print_table(f"{path.name} on {args.provider}", rows)


if __name__ == "__main__":
    main()
