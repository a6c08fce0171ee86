"""The requests that the speed benchmark serves."""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

MINILM = "Xenova/all-MiniLM-L6-v2"


@dataclass
class Workload:
    """`maxima` are those of the dims that vary. `dims` is what dynshape is given."""

    name: str
    model: str
    requests: list
    maxima: dict
    dims: dict


def minilm():
    return hf_hub_download(MINILM, "onnx/model.onnx")


def exported(folder, name):
    path = Path(folder) / f"{name}.onnx"
    if not path.exists():
        raise SystemExit(f"{path} is missing. Run: python benchmarks/architectures.py {folder}")
    return str(path)


def text_feeds(ids):
    ids = np.array([ids])
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def text_stream():
    """Each distinct paragraph of Python's own help topics with three words or more, shuffled."""
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(512)
    paragraphs = {part for topic in topics.values() for part in topic.split("\n\n")}
    texts = sorted(text for text in paragraphs if len(text.split()) >= 3)
    np.random.default_rng(0).shuffle(texts)
    return [each.ids for each in tokenizer.encode_batch(texts)]


def text(folder):
    requests = [text_feeds(ids) for ids in text_stream()[:300]]
    dims = {"sequence_length": "auto:512"}
    return Workload("MiniLM, 300 texts", minilm(), requests, {"sequence_length": 512}, dims)


def audio(folder):
    rng = np.random.default_rng(0)
    lengths = np.clip(rng.lognormal(np.log(32_000), 0.5, 16), 8000, 96_000).astype(int)
    requests = [{"input_values": rng.standard_normal((1, n), np.float32)} for n in lengths]
    model, dims = exported(folder, "wav2vec2_ts"), {"samples": "auto:96000"}
    return Workload("wav2vec2, 16 clips", model, requests, {"samples": 96_000}, dims)


def images(folder):
    rng = np.random.default_rng(0)
    sizes = rng.integers(130, 385, (30, 2))
    requests = [{"pixel_values": rng.standard_normal((1, 3, *s), np.float32)} for s in sizes]
    model, dims = exported(folder, "resnet50_ts"), {"height": "auto:384", "width": "auto:384"}
    return Workload("ResNet-50, 30 images", model, requests, {"height": 384, "width": 384}, dims)


def decode(run, steps=128):
    """Greedy decoding with distilgpt2. Yields each token."""
    slots = [f"past_key_values.{n}.{part}" for n in range(6) for part in ("key", "value")]
    cache = [np.zeros((1, 12, 0, 64), np.float32)] * len(slots)
    ids, seen = np.array([[464, 5417, 373, 9480, 11, 290]]), 0
    for _ in range(steps):
        places = np.arange(seen, seen := seen + ids.shape[1])[None]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((1, seen), int),
            "position_ids": places,
        }
        logits, *cache = run(None, feeds | dict(zip(slots, cache, strict=True)))
        ids = logits[:, -1:].argmax(-1)
        yield ids.item()
