from tests.rules.cases import Case, index_into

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
