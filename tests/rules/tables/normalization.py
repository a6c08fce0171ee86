from tests.rules.cases import Case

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
