"""Small models with state, and a conversation that holds a stream against plain onnxruntime."""

import copy
import re

import numpy as np
import onnxruntime

import dynshape
from tests.models import assert_same, model, plain

DIMS = {"batch": 1, "seq": [1, 8], "total": 48}
VOCABULARY = 20

# How the two key heads `K` become the four `KK`, turned for the product with the queries.
KEYS = {
    "repeated": """
        ku = Unsqueeze(K, two)  ke = Expand(ku, twice)  kr = Reshape(ke, four_heads)
        KK = Transpose<perm=[0,1,3,2]>(kr)""",
    "scaled through a view": """
        ku = Unsqueeze(K, two)  ke = Expand(ku, twice)  kr = Reshape(ke, four_heads)
        flat = Concat<axis=0>(rest, total, width)  kf = Reshape(kr, flat)
        kt = Transpose<perm=[0,2,1]>(kf)  back = Concat<axis=0>(rest, width, width, total)
        kb = Reshape(kt, back)  KK = Mul(kb, half)""",
    "interleaved": """
        ku = Unsqueeze(K, one)  ke = Expand(ku, twice_outside)  kr = Reshape(ke, four_heads)
        KK = Transpose<perm=[0,1,3,2]>(kr)""",
    "cast": """
        kh = Cast<to=11>(K)  kw = Tanh(kh)  kc = Cast<to=1>(kw)
        ku = Unsqueeze(kc, two)  ke = Expand(ku, twice)  kr = Reshape(ke, four_heads)
        KK = Transpose<perm=[0,1,3,2]>(kr)""",
    "read whole": """
        ks = CumSum(K, axis)  kr = Concat<axis=1>(K, ks)  KK = Transpose<perm=[0,1,3,2]>(kr)""",
}

# How the scores `S` become the weights `W`.
WEIGHTS = {
    "masked": "m = Add(S, bias)  W = Softmax<axis=-1>(m)",
    "chosen": "d = Div(S, half)  m = Where(seen, d, lowest)  W = Softmax<axis=3>(m)",
    "capped, with empty rows cleared": """
        t = Tanh(S)  m = Add(t, bias)  w = Softmax(m)  nan = IsNaN(w)  W = Where(nan, zero, w)""",
    "with no softmax": "e = Sigmoid(S)  W = Where(seen, e, zero)",
}

_LAYER = """
    q0 = MatMul(X, wq)  q1 = Reshape(q0, by_four)  q = Transpose<perm=[0,2,1,3]>(q1)
    k0 = MatMul(X, wk)  k1 = Reshape(k0, by_two)  k = Transpose<perm=[0,2,1,3]>(k1)
    v0 = MatMul(X, wv)  v1 = Reshape(v0, by_two)  v = Transpose<perm=[0,2,1,3]>(v1)
    K = Concat<axis=2>(PAST_K, k)  V = Concat<axis=-2>(PAST_V, v)
    {keys}
    S = MatMul(q, KK)
    {weights}
    vu = Unsqueeze(V, two)  ve = Expand(vu, twice)  VV = Reshape(ve, four_heads)
    a0 = MatMul(W, VV)  a1 = Transpose<perm=[0,2,1,3]>(a0)  a = Reshape(a1, joined)
    s = Add(X, a)  Y = Tanh(s)
"""


def layers(
    count=2,
    keys="repeated",
    weights="masked",
    causal=True,
    source="past_key_values",
    wave="wave = Sin(turn)",
):
    """The nodes from `input_ids` and `attention_mask` to `logits` and the presents."""
    text = f"""
        total = Shape<start=1>(attention_mask)  count = Shape<start=1>(input_ids)
        past = Sub(total, count)  end = Squeeze(total)  begin = Squeeze(past)
        places = Range(origin, end, step)  own = Range(begin, end, step)
        rows = Unsqueeze(own, one)  before = LessOrEqual(places, rows)
        flags = Cast<to=9>(attention_mask)  kept = Unsqueeze(flags, middle)
        seen = {"And(kept, before)" if causal else "Identity(kept)"}
        bias = Where(seen, zero, lowest)
        words = Gather(table, input_ids)  turn = Cast<to=1>(rows)  {wave}
        x0 = Add(words, wave)"""
    for index in range(count):
        body = _LAYER.format(keys=KEYS[keys], weights=WEIGHTS[weights])
        names = {name: f"{name}_{index}" for name in re.findall(r"(\w+) = ", body)}
        names |= {"X": f"x{index}", "Y": f"x{index + 1}"}
        for short, kind in (("K", "key"), ("V", "value")):
            names[short] = f'"present.{index}.{kind}"'
            names[f"PAST_{short}"] = f'"{source}.{index}.{kind}"'
        text += re.sub(r"\w+", lambda word, names=names: names.get(word[0], word[0]), body)
    return f"{text} logits = MatMul(x{count}, head)"


def caches(prefix, length, count=2):
    kinds = [(index, kind) for index in range(count) for kind in ("key", "value")]
    return ", ".join(f'float[batch,2,{length},4] "{prefix}.{i}.{kind}"' for i, kind in kinds)


def constants():
    lists = {
        "one": [1],
        "two": [2],
        "rest": [-1],
        "width": [4],
        "middle": [1, 2],
        "twice": [1, 1, 2, 1, 1],
        "twice_outside": [1, 2, 1, 1, 1],
        "four_heads": [0, 4, -1, 4],
        "by_four": [0, 0, 4, 4],
        "by_two": [0, 0, 2, 4],
        "joined": [0, 0, 16],
        "origin": 0,
        "step": 1,
        "axis": 2,
    }
    floats = {"zero": 0, "half": 0.5, "lowest": np.finfo(np.float32).min}
    return {
        **{name: np.array(value, np.int64) for name, value in lists.items()},
        **{name: np.array(value, np.float32) for name, value in floats.items()},
        "wq": (16, 16),
        "wk": (16, 8),
        "wv": (16, 8),
        "table": (VOCABULARY, 16),
        "head": (16, VOCABULARY),
    }


def decoder(**form):
    """Two layers of grouped attention, named as Optimum names them."""
    return model(
        f"""g (int64[batch,seq] input_ids, int64[batch,total] attention_mask,
               {caches("past_key_values", "past")})
            => (float[batch,seq,{VOCABULARY}] logits, {caches("present", "total")})
            {{ {layers(**form)} }}""",
        **constants(),
    )


def recurrent():
    """An LSTM whose state has dims with no names, as Silero's has."""
    return model(
        """g (float[steps,batch,3] x, float[1,?,4] h, float[1,?,4] c)
            => (float[steps,1,batch,4] y, float[1,?,4] hn, float[1,?,4] cn)
            { y, hn, cn = LSTM<hidden_size=4>(x, w, r, , , h, c) }""",
        w=(1, 16, 3),
        r=(1, 16, 4),
    )


def one_thread():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return options


def session_for(source, dims=DIMS, state="auto", **keywords):
    return dynshape.InferenceSession(source, one_thread(), dims=dims, state=state, **keywords)


def empty_cache(oracle, batch=1, **sizes):
    return {
        each.name: np.zeros(
            [batch, *(n if isinstance(n, int) else sizes.get(n, 0) for n in each.shape[1:])],
            np.float32,
        )
        for each in oracle.get_inputs()
        if each.name.startswith("past_key_values")
    }


class Chat:
    """A stream, and beside it plain onnxruntime fed its own state outputs."""

    def __init__(self, stream, oracle, batch=1, seed=0, tolerance=1e-4):
        self.tolerance = tolerance
        self.stream, self.oracle, self.rng = stream, oracle, np.random.default_rng(seed)
        self.state, self.mask = empty_cache(oracle, batch), np.ones((batch, 0), np.int64)

    @classmethod
    def on(cls, source, batch=1, **keywords):
        session = session_for(source, **keywords)
        return session, cls(session.stream(), plain(source), batch)

    def request(self, count, hidden=0):
        """`hidden` is the share of the new positions that the mask hides, but for the first."""
        shape = len(self.mask), count
        new = self.rng.random(shape) >= hidden
        mask = np.concatenate([self.mask, new], 1)
        mask[:, 0] = 1
        return {"input_ids": self.rng.integers(0, VOCABULARY, shape), "attention_mask": mask}

    def say(self, count, hidden=0):
        feeds = self.request(count, hidden)
        return self.follow(feeds, self.stream.run(None, feeds))

    def follow(self, feeds, results=None):
        """Take the step that the stream has taken, and compare the results."""
        logits, *presents = self.oracle.run(None, feeds | self.state)
        assert_same([logits] if results is None else results, [logits], self.tolerance)
        self.state, self.mask = (
            dict(zip(self.state, presents, strict=True)),
            feeds["attention_mask"],
        )
        return logits

    def truncate(self, length):
        self.stream.truncate(length)
        self.state = {name: x[:, :, :length] for name, x in self.state.items()}
        self.mask = self.mask[:, :length]

    def select(self, rows):
        self.stream.select(rows)
        self.state, self.mask = {name: x[rows] for name, x in self.state.items()}, self.mask[rows]

    def fork(self):
        other = copy.copy(self)
        other.stream = self.stream.fork()
        return other

    def check_state(self):
        state = self.stream.state
        assert list(state) == list(self.state)
        assert_same(list(state.values()), list(self.state.values()))
