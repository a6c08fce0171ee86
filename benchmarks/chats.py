"""Eight chats of different lengths: the time of a token for each, over that of taking them in turn.

Every side picks each chat's next token greedily. The sides take turns of a few steps.
onnxruntime-genai, if it is installed, runs a folder from its builder as one batch.
"""

import argparse
import importlib.util
import json
import time
from pathlib import Path

import numpy as np
import onnxruntime
from decoding import PROVIDERS, empty_cache
from tables import print_table

import dynshape

CONTEXT, PIECE, TURN = 512, 64, 4
LENGTHS = (30, 75, 120, 180, 240, 310, 390, 480)
DIMS = {"input_ids:0": [1, len(LENGTHS)], "input_ids:1": [1, PIECE], "attention_mask:1": CONTEXT}


def request(session, ids, mask):
    feeds = {"input_ids": ids, "attention_mask": mask}
    if any(each.name == "position_ids" for each in session.get_inputs()):
        feeds["position_ids"] = mask.cumsum(1)[:, -ids.shape[1] :] - 1
    return feeds


class Dynamic:
    """One batch in a dynamic session. Shorter chats are padded on the left."""

    def __init__(self, session, caches):
        lengths = np.array([next(iter(each.values())).shape[2] for each in caches])
        gaps = [[(0, 0), (0, 0), (lengths.max() - length, 0), (0, 0)] for length in lengths]
        self.session, self.mask = (
            session,
            np.arange(lengths.max()) >= (lengths.max() - lengths)[:, None],
        )
        self.cache = {
            name: np.concatenate(
                [np.pad(each[name], gap) for each, gap in zip(caches, gaps, strict=True)]
            )
            for name in caches[0]
        }

    def step(self, tokens):
        self.mask = np.pad(self.mask, [(0, 0), (0, 1)], constant_values=1).astype(np.int64)
        feeds = request(self.session, tokens[:, None], self.mask) | self.cache
        logits, *presents = self.session.run(["logits", *presents_of(self.cache)], feeds)
        self.cache = dict(zip(self.cache, presents, strict=True))
        return logits[:, 0]


class InTurn:
    def __init__(self, session, caches):
        self.chats = [Dynamic(session, [cache]) for cache in caches]

    def step(self, tokens):
        return np.concatenate([chat.step(tokens[i : i + 1]) for i, chat in enumerate(self.chats)])


class Streams:
    def __init__(self, session, caches):
        self.session, self.streams = session, [session.stream(cache) for cache in caches]

    def step(self, tokens):
        requests = [{"input_ids": token.reshape(1, 1)} for token in tokens]
        results = self.session.run_many(["logits"], requests, streams=self.streams)
        return np.concatenate([logits[:, 0] for (logits,) in results])


class GenAI:
    """It takes a batch's prompts only once, and from then on picks the tokens itself."""

    def __init__(self, folder, prompts, threads):
        import onnxruntime_genai as genai

        config = genai.Config(str(folder))
        if threads:
            options = {"session_options": {"intra_op_num_threads": threads}}
            config.overlay(json.dumps({"model": {"decoder": options}}))
        self.model = genai.Model(config)
        parameters = genai.GeneratorParams(self.model)
        limits = {"min_length": CONTEXT, "max_length": CONTEXT}
        parameters.set_search_options(batch_size=len(prompts), do_sample=False, **limits)
        padding = json.loads((folder / "genai_config.json").read_text())["model"]["pad_token_id"]
        batch = np.full((len(prompts), max(map(len, prompts))), padding, np.int32)
        for row, prompt in zip(batch, prompts, strict=True):
            row[: len(prompt)] = prompt
        self.generator = genai.Generator(self.model, parameters)
        self.generator.append_tokens(batch)
        self.generator.generate_next_token()

    def step(self, tokens):
        self.generator.generate_next_token()


def presents_of(cache):
    return [name.replace("past_key_values", "present") for name in cache]


def sides_for(path, provider, prompts, threads):
    def options():
        each = onnxruntime.SessionOptions()
        each.log_severity_level, each.intra_op_num_threads = 3, threads
        return each

    def ours(merge):
        return dynshape.InferenceSession(file, options(), providers, dims=DIMS, merge=merge)

    def cache_after(prompt):
        feeds = request(dynamic, prompt[None], np.ones((1, len(prompt)), np.int64)) | empty
        return dict(zip(empty, dynamic.run(presents_of(empty), feeds), strict=True))

    file, providers = str(path / "model.onnx" if path.is_dir() else path), PROVIDERS[provider]
    dynamic = onnxruntime.InferenceSession(file, options(), providers)
    empty = empty_cache(dynamic)
    caches = [cache_after(prompt) for prompt in prompts]
    sides = {"dynamic session, in turn": InTurn(dynamic, caches)}
    is_genai = (path / "genai_config.json").exists()
    if not is_genai:  # GroupQueryAttention does not take a batch that is padded on the left.
        sides["dynamic session, left-padded batch"] = Dynamic(dynamic, caches)
    sides["streams in turn"] = Streams(ours(merge=False), caches)
    sides["streams in slots"] = Streams(ours(merge=True), caches)
    if is_genai and provider == "cpu" and importlib.util.find_spec("onnxruntime_genai"):
        sides["onnxruntime-genai's batch"] = GenAI(path, prompts, threads)
    return sides


def measure(path, provider, rounds, cpu_time, shorter):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(1000, 2000, max(length // shorter, 1)) for length in LENGTHS]
    sides, start = (
        sides_for(path, provider, prompts, int(cpu_time)),
        rng.integers(1000, 2000, len(LENGTHS)),
    )
    first = {name: side.step(start) for name, side in sides.items()}
    tokens = dict.fromkeys(sides, start)
    clock, seconds = time.process_time if cpu_time else time.perf_counter, []
    for _ in range(rounds):
        seconds.append([])
        for name, side in sides.items():
            time.sleep(0 if cpu_time else 0.2)  # For the last side's threads to stop spinning.
            began = clock()
            for _ in range(TURN):
                if (logits := side.step(tokens[name])) is not None:
                    tokens[name] = logits.argmax(1)
            seconds[-1].append((clock() - began) / TURN)
    seconds, expected = np.array(seconds), first["dynamic session, in turn"]
    for name, own in zip(sides, seconds.T, strict=True):
        yield {
            "side": name,
            "ms a step": f"{np.median(own) * 1e3:.1f}",
            "tokens/s": f"{len(LENGTHS) / np.median(own):.0f}",
            "ratio": f"{np.median(own / seconds[:, 0]):.2f}",
            "error": "" if first[name] is None else f"{abs(first[name] - expected).max():.0e}",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path, help="files, or folders with a model.onnx")
    parser.add_argument("--provider", choices=PROVIDERS, default="cpu")
    parser.add_argument("--rounds", type=int, choices=range(1, 8), default=7)
    parser.add_argument("--cpu-time", action="store_true", help="on one thread, for a busy machine")
    parser.add_argument("--shorter", type=int, default=1, help="divide each chat's length by this")
    args = parser.parse_args()
    for path in args.models:
        rows = measure(path, args.provider, args.rounds, args.cpu_time, args.shorter)
        print_table(f"{path.name} on {args.provider}", list(rows))


if __name__ == "__main__":
    main()
