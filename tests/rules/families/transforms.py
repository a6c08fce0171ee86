import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates


@generates("DFT")
def fourier(g):
    x = g.tensor([None] * g.integer(2, 3) + [g.integer(1, 2)])
    axis = g.integer(0, x.rank - 2) - x.rank * g.chance(0.3)
    g.node(x, dft_length=g.choice(None, 4, 5, g.dim()), axis=g.maybe(axis, 0.7))


@generates("STFT")
def short_time_fourier(g):
    x, length = g.tensor([None, None, g.choice(1, 1, 2)]), g.choice(2, 3, 4, g.dim())
    window = g.weights([length]) if g.chance() else None
    step = g.choice(1, 2, 5, g.dim() + 1)
    g.node(x, window, frame_step=step, frame_length=g.maybe(length) if window else length)


@generates("Det")
def determinant(g):
    side = g.choice(g.dim(), g.dim(), 2)
    g.node(g.tensor([None] * g.integer(0, 2) + [side, side]))


@generates("TfIdfVectorizer")
def count_ngrams(g):
    pool, least = [0, 2, 1, 0, 0, 0, 3, 1], g.integer(1, 2)
    strings = g.dtype.kind == "O"
    g.node(
        g.tensor(rank=(1, 2), within=(0, 3)),
        pool_int64s=None if strings else pool,
        pool_strings=[*map(str, pool)] if strings else None,
        ngram_counts=[0, 2],
        ngram_indexes=g.sample(range(6), 5),
        min_gram_length=least,
        max_gram_length=g.integer(least, 2),
        max_skip_count=g.integer(0, 2),
        mode=g.choice("TF", "IDF", "TFIDF"),
        weights=g.maybe([0.5, 1.0, 2.0, 3.0, 4.0]),
    )


@generates("BitCast")
def reinterpret(g):
    x = g.tensor()
    g.node(x, to=np_dtype_to_tensor_dtype(np.dtype(f"{g.choice('i', 'u')}{x.dtype.itemsize}")))


NGRAMS = """mode="TF", min_gram_length=1, max_gram_length=2, max_skip_count=1,
    ngram_counts=[0,2], ngram_indexes=[0,1,2]"""

CASES = [
    Case("float[b,4,n,2] x", "DFT<inverse=1>(x)"),
    Case("float[b,s,1] x", "DFT<onesided=1>(x, 6)", opset=20),
    Case("float[b,s,1] x", "DFT(x)", static=False),
    Case("float[b,s,1] x", "STFT(x, 2, float[4])"),
    Case("float[b,s,2] x", 'STFT<onesided=0>(x, 1, "", 3)'),
    Case("float[b,n,n] x", "Det(x)"),
    Case(
        "int64[b,s] x", f"TfIdfVectorizer<{NGRAMS}, pool_int64s=[0,1,1,0]>(x)", values={"x": (0, 2)}
    ),
    Case("string[s] x", f'TfIdfVectorizer<{NGRAMS}, pool_strings=["","1","1",""]>(x)'),
    Case("float[n,m] x", "BitCast<to=6>(x)", opset=26),
]
