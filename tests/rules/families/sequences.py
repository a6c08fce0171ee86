import numpy as np
from onnx import TensorProto

from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates

_LIST = ["_"]  # A sequence is not fetched.


def _item(g, like):
    return g.tensor([g.choice(like.shape[0], g.size()), *like.shape[1:]], like.dtype)


def _sequence(g):
    """A sequence, and a tensor like its items."""
    x = g.tensor(dtype=g.choice("f", "i8"), rank=(1, 3))
    if g.chance(0.25):
        rows = g.add("SplitToSequence", x, axis=0, keepdims=1, outputs=_LIST)
        return rows, x.but(shape=(1, *x.shape[1:]))
    parts = [x, *(_item(g, x) for _ in range(g.integer(0, 2)))]
    return g.add("SequenceConstruct", *parts, outputs=_LIST), x


def _position(g):
    dtype = g.choice(np.int64, np.int32)
    return (
        g.tensor([], dtype, within=(-2, 1))
        if g.chance(0.2)
        else g.constant(g.integer(-3, 3), dtype)
    )


def _read(g, sequence):
    g.add("SequenceLength", sequence)
    g.add("SequenceAt", sequence, g.choice(0, -1))
    if g.chance():
        g.add("ConcatFromSequence", sequence, axis=0)


@generates("SequenceEmpty")
def empty(g):
    (sequence,) = g.node(dtype=g.maybe(TensorProto.FLOAT), outputs=_LIST)
    _read(g, g.add("SequenceInsert", sequence, g.tensor(dtype="f", rank=(1, 3)), outputs=_LIST))


@generates("SequenceConstruct")
def construct(g):
    x = g.tensor(rank=(1, 3))
    _read(g, *g.node(x, *(_item(g, x) for _ in range(g.integer(0, 2))), outputs=_LIST))


@generates("SequenceInsert", "SequenceErase")
def change(g):
    sequence, x = _sequence(g)
    added = [_item(g, x)] if g.op == "SequenceInsert" else []
    _read(g, *g.node(sequence, *added, g.maybe(_position(g)), outputs=_LIST))


@generates("SequenceAt", "SequenceLength")
def look(g):
    g.node(_sequence(g)[0], _position(g) if g.op == "SequenceAt" else None)


@generates("ConcatFromSequence")
def concat(g):
    sequence, x = _sequence(g)
    g.node(sequence, axis=g.choice(0, g.axis(x), x.rank), new_axis=g.choice(None, 0, 1))


@generates("SplitToSequence")
def split(g):
    shape = [g.size() for _ in range(g.integer(1, 3))]
    axis, lengths = g.integer(-len(shape), len(shape) - 1), [g.size(), g.size()]
    chunks = g.choice(None, 1, 2, g.dim(), lengths)
    shape[axis] = sum(lengths) if chunks is lengths else shape[axis]
    _read(g, *g.node(g.tensor(shape), chunks, axis=axis, outputs=_LIST))


@generates("SequenceMap")
def map_items(g):
    sequence, x = _sequence(g)
    other = g.choice(sequence, g.tensor([], x.dtype))
    like = x.but(shape=(g.dim(), *x.shape[1:]))

    def body(item, second):
        return [g.add("Add", g.add("ReduceMax", item, axes=[0]), second)]

    graph = g.graph(body, like, like if other is sequence else other)
    graph.output[0].type.CopyFrom(graph.input[0].type)
    _read(g, *g.node(sequence, other, body=graph, outputs=_LIST))


CASES = [
    Case(
        "float[n,2] x",
        """_e = SequenceEmpty(); _a = SequenceInsert(_e, x); _b = SequenceConstruct(x, float[1,2])
        _c = SequenceErase(_b, 0); c = SequenceAt(_c, -1); _d = SequenceInsert(_a, c, 0)
        _m = SequenceMap(_d) <body = f (float[?,2] t) => (float[?,2] u) { u = Softmax<axis=0>(t) }>
        y = ConcatFromSequence<axis=0>(_m); _s = SplitToSequence(x); k = SequenceLength(_s)""",
    ),
]
