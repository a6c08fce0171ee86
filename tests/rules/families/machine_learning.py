import numpy as np
from onnx import numpy_helper

from dynshape._compile.ir.registry import MACHINE_LEARNING
from tests.rules.cases import Case, index_into
from tests.rules.generated import catalogue


def generates(*ops):
    return catalogue.generates(*ops, domain=MACHINE_LEARNING)


def _floats(g, count):
    return [g.integer(-8, 8) / 4 for _ in range(count)]


def _rows(g):
    """Rows of a fixed width, one row, or rows whose width is a dim that is now and then right."""
    width = g.integer(1, 3)
    return g.tensor(g.choice(*[[None, width]] * 4, [width], [None, None], [None, 2, width])), width


def _only(g, **given):
    """No attribute but these."""
    return dict.fromkeys(catalogue.schema(g.domain, g.op, g.opsets[g.domain]).attributes) | given


def _labels(g, count, integers="classlabels_ints"):
    return g.choice({integers: [*range(3, 3 + count)]}, {"classlabels_strings": [*"abc"[:count]]})


def _transform(g):
    return {"post_transform": g.choice(None, "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")}


@generates("Binarizer")
def binarize(g):
    g.node(g.tensor())


@generates("LabelEncoder")
def encode(g):
    if g.version == 1:
        return g.node(g.tensor(), classes_strings=["1", "0", "3"], default_string=g.maybe("?"))
    tables = {"strings": ["1", "0", "3"], "int64s": [1, 0, 3], "floats": [1.0, 0.0, 0.5]}
    keys, values = {"O": "strings", "i": "int64s", "f": "floats"}[g.dtype.kind], g.choice(*tables)
    table = {f"keys_{keys}": tables[keys], f"values_{values}": tables[values]}
    table[f"default_{values[:-1]}"] = g.maybe(tables[values][0])
    if g.version > 3 and g.chance():
        arrays = np.array(tables[keys], g.dtype), np.array([5, 6, 7], g.choice("int64", "f", "d"))
        tensors = map(numpy_helper.from_array, (*arrays, arrays[1][:1]))
        table = dict(zip(("keys_tensor", "values_tensor", "default_tensor"), tensors, strict=True))
    return g.node(g.tensor(), **_only(g, **table))


@generates("CategoryMapper")
def map_categories(g):
    g.node(
        g.tensor(), cats_int64s=[1, 2], cats_strings=["3", "0"], default_string="?", default_int64=7
    )


@generates("OneHotEncoder")
def one_hot(g):
    table = {"cats_strings": [*"213"]} if g.dtype.kind == "O" else {"cats_int64s": [2, 1, 3]}
    x = g.tensor(
        values=lambda rng, shape, at: rng.integers(1, 4, shape).astype(str).astype(g.dtype)
    )
    g.node(x if g.chance() else g.tensor(), **_only(g, **table, zeros=g.choice(None, 0, 1)))


@generates("Normalizer")
def normalize(g):
    g.node(g.tensor(rank=(1, 2)), norm=g.choice("MAX", "L1", "L2"))


@generates("Scaler")
def scale(g):
    x, width = _rows(g)
    count = g.choice(1, width)
    g.node(x, offset=_floats(g, count), scale=_floats(g, count))


@generates("Imputer")
def impute(g):
    (x, width), kind = _rows(g), "float" if g.dtype.kind == "f" else "int64"
    values = [x.dtype.type(4 * value).item() for value in _floats(g, g.choice(1, width))]
    g.node(
        x,
        **_only(g, **{f"imputed_value_{kind}s": values, f"replaced_value_{kind}": g.integer(0, 1)}),
    )


@generates("ArrayFeatureExtractor")
def extract(g):
    x = g.tensor(rank=(1, 3))
    indices = g.choice([g.size()], [2], [g.size(), 2], [2, g.size()], [])
    g.node(x, g.weights(indices, np.int64, within=(0, x.shape[-1] - 1)))


@generates("FeatureVectorizer")
def vectorize(g):
    first, _ = _rows(g)
    parts = [first, *(g.tensor([*first.shape[:-1], 2]) for _ in range(g.integer(0, 2)))]
    g.node(*parts, inputdimensions=[g.integer(1, 3) for _ in parts])


@generates("LinearRegressor", "LinearClassifier")
def linear(g):
    (x, width), count = _rows(g), g.integer(1, 3)
    form = {"coefficients": _floats(g, count * width), "intercepts": _floats(g, count)}
    if g.op == "LinearClassifier":
        form |= {"classlabels_ints": None, "classlabels_strings": None} | _labels(g, max(count, 2))
    g.node(x, **form, **_transform(g), targets=count)


@generates("SVMRegressor", "SVMClassifier")
def support_vectors(g):
    (x, width), classes = _rows(g), g.integer(2, 3) if g.op == "SVMClassifier" else 1
    pairs, form = max(classes * (classes - 1) // 2, 1), _transform(g) | _labels(g, classes)
    form |= {"coefficients": _floats(g, classes * width), "rho": _floats(g, pairs)}
    if g.chance(0.7):
        form |= {"kernel_type": g.choice("LINEAR", "POLY", "RBF", "SIGMOID")}
        form |= {"kernel_params": [0.5, 1.0, 2.0], "support_vectors": _floats(g, classes * width)}
        form |= {"coefficients": _floats(g, classes * max(classes - 1, 1))}
        form |= {"n_supports": 1, "vectors_per_class": [1] * classes}
        form |= {f"prob_{name}": _floats(g, pairs) for name in "ab" * g.chance()}
    g.node(x, **_only(g, **form, one_class=g.maybe(1)))


@generates("TreeEnsembleRegressor", "TreeEnsembleClassifier")
def stumps(g):
    (x, width), count = _rows(g), g.integer(1, 3)
    mode = "BRANCH_" + g.choice("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")
    nodes = {"treeids": [0] * 3, "nodeids": [0, 1, 2], "modes": [mode, "LEAF", "LEAF"]}
    nodes |= {"featureids": [g.integer(0, width - 1), 0, 0], "values": _floats(g, 3)}
    nodes |= {"truenodeids": [1, 0, 0], "falsenodeids": [2, 0, 0], "hitrates": g.maybe([1.0] * 3)}
    nodes |= {"missing_value_tracks_true": g.maybe([1, 0, 0])}
    leaves = {"treeids": [0, 0], "nodeids": [1, 2], "ids": [0, count - 1], "weights": _floats(g, 2)}
    leaf = "target" if g.op == "TreeEnsembleRegressor" else "class"
    form = {f"nodes_{k}": v for k, v in nodes.items()} | {
        f"{leaf}_{k}": v for k, v in leaves.items()
    }
    form |= _transform(g) | _labels(g, max(count, 2), "classlabels_int64s")
    form |= {"aggregate_function": g.choice(None, "AVERAGE", "MIN", "MAX"), "n_targets": count}
    g.node(x, **_only(g, **form, base_values=g.maybe(_floats(g, count))))


@generates("TreeEnsemble")
def ensemble(g):
    (x, width), count = _rows(g), g.integer(1, 3)

    def tensor(values, dtype=x.dtype):
        return numpy_helper.from_array(np.array(values, dtype))

    nodes = {"featureids": [g.integer(0, width - 1)], "modes": tensor([g.integer(0, 5)], np.uint8)}
    nodes |= {"splits": tensor(_floats(g, 1)), "missing_value_tracks_true": g.maybe([1])}
    nodes |= {"truenodeids": [0], "trueleafs": [1], "falsenodeids": [1], "falseleafs": [1]}
    form = {f"nodes_{name}": value for name, value in nodes.items()}
    form |= {"leaf_targetids": [0, count - 1], "leaf_weights": tensor(_floats(g, 2))}
    form |= {"aggregate_function": g.integer(0, 3), "post_transform": g.integer(0, 4)}
    g.node(x, **_only(g, **form, tree_roots=[0], n_targets=count))


ML = "ai.onnx.ml"
ROWS = "float[n,2] x"
STUMP = """nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2], nodes_featureids=[1,0,0],
    nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[0.0,0.0,0.0],
    nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0]"""
LEAVES = "class_treeids=[0,0], class_nodeids=[1,2], class_weights=[0.2,0.9]"
VECTORS = (
    'kernel_type="RBF", kernel_params=[0.5,0.0,3.0], support_vectors=[1.0,0.0,0.0,1.0,1.0,1.0]'
)

CASES = [
    Case("float[n,m] x", f"{ML}.Binarizer<threshold=0.5>(x)"),
    Case("string[n,m] x", f'{ML}.LabelEncoder<keys_strings=["1","2"], values_floats=[0.5,2.0]>(x)'),
    Case(
        "int64[n] x",
        f"{ML}.LabelEncoder<keys_int64s=[1,2], values_tensor=double[2]{{3,4}}, "
        "default_tensor=double[1]{0}>(x)",
        domains={ML: 4},
    ),
    Case("int64[n] x", f'{ML}.LabelEncoder<classes_strings=["a","b"]>(x)', domains={ML: 1}),
    Case("string[n] x", f'{ML}.CategoryMapper<cats_strings=["1"], cats_int64s=[7]>(x)'),
    Case(
        "int64[n,2] x", f"{ML}.OneHotEncoder<cats_int64s=[1,2], zeros=0>(x)", values={"x": (1, 2)}
    ),
    Case(
        "string[n] x",
        f'{ML}.OneHotEncoder<cats_strings=["1","2"], zeros=0>(x)',
        values={"x": (1, 2)},
    ),
    Case(ROWS, f"{ML}.Scaler<offset=[1.0,2.0], scale=[2.0,3.0]>(x)"),
    Case(ROWS, f"{ML}.Imputer<imputed_value_floats=[1.0,2.0], replaced_value_float=0.0>(x)"),
    Case(ROWS, f'{ML}.Normalizer<norm="MAX">(x)'),
    Case("float[n,m] x", f'{ML}.Normalizer<norm="MAX">(x)'),
    Case(
        "float[n,m] x, int64[k] i",
        f"{ML}.ArrayFeatureExtractor(x, i)",
        values={"i": index_into("m", negative=False)},
    ),
    Case("float[m] x", f"{ML}.ArrayFeatureExtractor(x, [0,2])"),
    Case(
        f"{ROWS}, float[n,1] z", f"{ML}.FeatureVectorizer<inputdimensions=[2,1]>(x, z)", empty=False
    ),
    Case(ROWS, f"{ML}.LinearRegressor<coefficients=[1.0,2.0,3.0,4.0], targets=2>(x)"),
    Case(
        ROWS,
        f"{ML}.SVMRegressor<{VECTORS}, n_supports=3, coefficients=[1.0,2.0,3.0], rho=[0.1]>(x)",
    ),
    Case(
        ROWS,
        f"{ML}.TreeEnsembleRegressor<{STUMP}, {LEAVES.replace('class', 'target')}, "
        "target_ids=[0,1], n_targets=2>(x)",
    ),
    Case(
        "float[n,m] x",
        f"""{ML}.TreeEnsemble<n_targets=2, tree_roots=[0], nodes_featureids=[1],
            nodes_modes=uint8[1]{{0}}, nodes_splits=float[1]{{0}}, nodes_truenodeids=[0],
            nodes_trueleafs=[1], nodes_falsenodeids=[1], nodes_falseleafs=[1],
            leaf_targetids=[0,1], leaf_weights=float[2]{{1,2}}>(x)""",
        domains={ML: 5},
    ),
    *(
        Case(ROWS, f"label, scores = {ML}.{classifier}(x)")
        for classifier in (
            "LinearClassifier<coefficients=[1.0,2.0], intercepts=[0.1], classlabels_ints=[0,1]>",
            """LinearClassifier<coefficients=[1.0,2.0,3.0,1.0,0.0,-1.0], intercepts=[0.1,0.2,0.3],
                classlabels_strings=["a","b","c"], post_transform="SOFTMAX">""",
            f"TreeEnsembleClassifier<{STUMP}, {LEAVES}, class_ids=[0,0], classlabels_int64s=[0,1]>",
            f"""TreeEnsembleClassifier<{STUMP}, {LEAVES}, class_ids=[0,2],
                classlabels_strings=["a","b","c"]>""",
            f"""SVMClassifier<{VECTORS}, vectors_per_class=[2,1], coefficients=[1.0,2.0,-3.0],
                rho=[0.1], classlabels_ints=[0,1]>""",
            f"""SVMClassifier<{VECTORS[:-1]},2.0,2.0], vectors_per_class=[1,1,1,1],
                coefficients={[0.5, -1.0] * 6}, rho={[0.1] * 6}, classlabels_ints=[0,1,2,3]>""",
        )
    ),
]
