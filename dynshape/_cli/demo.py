"""`dynshape demo`."""

import argparse
import warnings

import numpy as np

import dynshape
from dynshape._cli import options
from dynshape._errors import DynshapeWarning
from dynshape._runtime import CPU, onnxruntime_module
from dynshape._session import InferenceSession

_WIDTH, _WORDS, _LONGEST = 32, 100, 64

_ENCODER = """
<ir_version: 8, opset_import: ["" : 17]>
encoder (int64[batch, tokens] ids) => (float[batch, 32] embedding) {
    [embed] x = Gather(words, ids)
    [query] q = MatMul(x, query)
    [key] k = Transpose<perm = [0, 2, 1]>(x)
    [scores] scores = MatMul(q, k)
    [attention] weights = Softmax(scores)
    [context] context = MatMul(weights, x)
    [pool] embedding = ReduceMean<axes = [1], keepdims = 0>(context)
}
"""


def _demo_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The model is a small attention encoder with mean pooling, built in memory."


@options.verb("demo", _demo_arguments)
def demo_verb(args: argparse.Namespace) -> int:
    """Serve many lengths with few compiles, and compare with padding by hand. Needs no model."""
    rng = np.random.default_rng(0)
    model, dims = _model(rng), {"batch": 1, "tokens": [16, 32, _LONGEST]}
    unpadded = onnxruntime_module().InferenceSession(model, providers=[CPU])
    exact = InferenceSession(model, dims=dims)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)  # It warns of what the table shows.
        plain = InferenceSession(model, dims=dims, padding="plain")
    errors = {}
    for length in range(1, _LONGEST + 1):
        feeds = {"ids": rng.integers(1, _WORDS, (1, length))}
        (expected,) = unpadded.run(None, feeds)
        errors[length] = [np.abs(s.run(None, feeds)[0] - expected).max() for s in (plain, exact)]
    print(f"An attention encoder, as dynshape sees it:\n\n{dynshape.analyze(model, dims)}\n")
    print("Largest error against the unpadded model:\n\n  tokens  zero padding  dynshape")
    for length in (1, 7, 16, 17, 40, 63):
        print("  {:6}  {:12.1e}  {:8.1e}".format(length, *errors[length]))
    stats, worst = exact.stats(), max(ours for _, ours in errors.values())
    print(
        f"\n{stats.runs} lengths took {stats.compiles} compiles; the largest error is {worst:.1e}."
    )
    return int(not worst < 1e-4)


def _model(rng: np.random.Generator) -> bytes:
    from onnx import numpy_helper, parser

    model = parser.parse_model(_ENCODER)
    for name, rows, spread in (("words", _WORDS, 1.0), ("query", _WIDTH, 1 / _WIDTH)):
        weights = rng.normal(0, spread, (rows, _WIDTH)).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, name))
    return model.SerializeToString()
