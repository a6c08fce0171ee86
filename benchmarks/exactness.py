"""The largest error of dynshape and of plain zero padding on real models, and the analysis time."""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from huggingface_hub import hf_hub_download
from tables import print_table
from workloads import MINILM

import dynshape

# The smallest size of each dim, and its one bucket.
SIZES = {
    "batch": (1, 2),
    "batch_size": (1, 2),
    "seq": (1, 32),
    "sequence_length": (1, 32),
    "past": (0, 32),
    "samples": (4000, 16_000),
    "height": (64, 224),
    "width": (64, 224),
}


def request(inputs, sizes, rng):
    feeds = {}
    for each in inputs:
        shape = [sizes.get(dim, dim) for dim in each.shape]
        if "float" in each.type:
            feeds[each.name] = rng.standard_normal(shape, np.float32)
        elif each.name == "attention_mask":
            feeds[each.name] = np.int64((rng.random(shape) < 0.9) | (np.arange(shape[1]) == 0))
        else:
            feeds[each.name] = rng.integers(0, 2 if "type" in each.name else 1000, shape)
    return feeds


def compare(name, path, count):
    began = time.perf_counter()
    explanation = dynshape.analyze(path)
    seconds = time.perf_counter() - began
    free = [dim for dim in explanation.verdicts if dim not in explanation.follows]
    dims, rng = {dim: SIZES[dim][1] for dim in free}, np.random.default_rng(0)
    sessions = [dynshape.InferenceSession(path, dims=dims, padding=p) for p in ("strict", "plain")]
    oracle, errors = ort.InferenceSession(path), np.zeros(2)
    randoms = [
        {dim: rng.integers(SIZES[dim][0], dims[dim] + 1) for dim in free} for _ in range(count)
    ]
    for sizes in [dims, {dim: SIZES[dim][0] for dim in free}, *randoms]:
        sizes = sizes | {"total": sizes.get("past", 0) + sizes.get("seq", 0)}
        feeds = request(oracle.get_inputs(), sizes, rng)
        expected = oracle.run(None, feeds)
        for index, session in enumerate(sessions):
            for result, wanted in zip(session.run(None, feeds), expected, strict=True):
                errors[index] = np.maximum(errors[index], np.abs(result - wanted).max())
    return {
        "model": name,
        "zero padding": f"{errors[1]:.2g}",
        "dynshape": f"{errors[0]:.1g}",
        "compiles": sessions[0].stats().compiles,
        "analysis s": round(seconds, 2),
    }


def stack(layers):
    """Attention and a norm along the sequence, `layers` times."""
    body = "".join(
        f"k{n} = Transpose<perm = [0, 2, 1]>(x{n})  s{n} = MatMul(x{n}, k{n}) "
        f"p{n} = Softmax(s{n})  c{n} = MatMul(p{n}, x{n}) "
        f"m{n} = ReduceMean<axes = [1]>(c{n})  x{n + 1} = Sub(c{n}, m{n}) "
        for n in range(layers)
    )
    header = '<ir_version: 8, opset_import: ["" : 17]>'
    text = f"{header} g (float[b, n, 8] x0) => (float[b, n, 8] x{layers}) {{ {body} }}"
    return onnx.parser.parse_model(text).SerializeToString()


def growth():
    rows = []
    for layers in (100, 1000):
        model, times = stack(layers), []
        for _ in range(3):
            began = time.perf_counter()
            dynshape.analyze(model)
            times.append(time.perf_counter() - began)
        rows.append({"nodes": 6 * layers, "analysis s": round(min(times), 2)})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models that architectures.py exported")
    parser.add_argument("--requests", type=int, default=12, help="at random sizes, for each model")
    args = parser.parse_args()
    warnings.simplefilter("ignore", dynshape.DynshapeWarning)  # Plain padding warns of its leaks.
    models = {"minilm_int8": hf_hub_download(MINILM, "onnx/model_quantized.onnx")}
    models |= {path.stem: path for path in sorted(args.folder.glob("*_[td][sy].onnx"))}
    print_table("Largest error", [compare(*each, args.requests) for each in models.items()])
    print_table("A graph ten times as deep", growth())


if __name__ == "__main__":
    main()
