from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates


def _epsilon(g):
    return g.choice(None, 0.5, 1e-12)


def _data(g, rank):
    """Now and then with flat rows, whose deviations must be exactly 0."""
    return g.tensor(rank=rank, within=(3, 3)) if g.chance(0.1) else g.tensor(rank=rank)


@generates("LayerNormalization", "RMSNormalization")
def layer_norm(g):
    x = _data(g, (1, 4))
    axis = g.axis(x)
    shapes = x.shape[axis:], x.shape[axis:], g.broadcasting(x.shape)
    scale, bias = g.weights(g.choice(*shapes)), g.op == "LayerNormalization" and g.chance()
    bias = g.weights(g.choice(*shapes)) if bias else None
    g.node(x, scale, bias, axis=axis, epsilon=_epsilon(g), stash_type=g.maybe(1))


@generates("InstanceNormalization")
def instance_norm(g):
    x = _data(g, (3, 4))
    g.node(x, g.weights(x.shape[1:2]), g.weights(x.shape[1:2]), epsilon=_epsilon(g))


@generates("GroupNormalization")
def group_norm(g):
    groups = g.choice(1, 2)
    x = g.tensor([None, groups * g.choice(1, 3), *[None] * g.choice(1, 2)])
    weights = (g.weights(x.shape[1:2]) for _ in range(2))
    g.node(x, *weights, num_groups=groups, epsilon=g.choice(None, 0.5))


@generates("BatchNormalization")
def batch_norm(g):
    x, spatial = _data(g, (2, 4)), g.version > 7 or g.chance(0.7)
    shape, training = x.shape[1 : 2 if spatial else None], g.version > 9 and g.chance(0.3)
    # In training, onnxruntime overwrites the last two if they are results of other nodes.
    weights = [g.weights(shape, within=each) for each in (None, None, (-2, 2), (0.5, 2))]
    form = {"spatial": int(spatial), "training_mode": int(training), "epsilon": _epsilon(g)}
    g.node(x, *weights, **form, outputs=3 if training else g.choice(1, 1, 1, 5))


@generates("MeanVarianceNormalization")
def standardize(g):
    x = g.tensor(rank=(1, 4))
    g.node(x, axes=None if x.rank == 4 and g.chance() else g.axes(x))


@generates("LpNormalization")
def lp_norm(g):
    x = g.tensor(rank=(1, 4))
    g.node(x, axis=g.maybe(g.axis(x), 0.8), p=g.choice(None, 1, 2))


@generates("LRN")
def local_response(g):
    g.node(g.tensor(rank=(4, 4)), size=g.choice(1, 3, 5))


_WEIGHTS = "float[2], float[2], float[2], [0.5,2.0]"

CASES = [
    Case("float[n,m,3] x", "y, mean, scale = LayerNormalization(x, float[3], float[3])"),
    Case("float[n,m,3] x", "y, mean, scale = LayerNormalization<axis=1>(x, float[3], float[3])"),
    Case("float16[n,m] x, float16[m] w", "LayerNormalization<epsilon=0.1>(x, w)"),
    Case("float[n,3] x", "RMSNormalization(x, float[3])", opset=23),
    Case("float[n,m] x, float[m] w", "RMSNormalization(x, w)", opset=23),
    Case("float[n,2,3] x", "InstanceNormalization(x, float[2], float[2])"),
    Case(
        "float[k,2,n,m] x", "InstanceNormalization<epsilon=0.1>(x, float[2], float[2])", empty=False
    ),
    Case("float[n,2,m] x", f"BatchNormalization(x, {_WEIGHTS})"),
    Case("float[n,2,m] x", f"y, a, b, c, d = BatchNormalization(x, {_WEIGHTS})", opset=13),
    Case("float[n,2,m] x", f"y, a, b = BatchNormalization<training_mode=1>(x, {_WEIGHTS})"),
    Case("float[n,m] x", "a = LpNormalization<axis=0>(x); b = LpNormalization<p=1>(x)"),
    Case("float[1,c,n,2] x", "LRN<size=3, alpha=0.5>(x)"),
    Case("float[k,2,n,3] x", "MeanVarianceNormalization(x)"),
    Case("float[k,4,n] x", "GroupNormalization<num_groups=2>(x, float[4], float[4])", opset=21),
]
