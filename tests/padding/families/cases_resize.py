import numpy as np

from tests.padding.families.kit import Case

MAPPINGS = [
    "half_pixel",
    "asymmetric",
    "align_corners",
    "pytorch_half_pixel",
    "half_pixel_symmetric",
]


def scaled(attributes, *scales, shape="b,2,h,w", **rest):
    return Case(
        f"""(float[{shape}] x) => (y) {{ y = Resize<{attributes}>(x, "", scales) }}""",
        opset=19,
        stored={"scales": np.float32(scales)},
        **rest,
    )


def like_another(attributes, **rest):
    return Case(
        f"""(float[1,2,h,w] x, float[m,n] other) => (y) {{
            sizes = Shape(other)
            y = Resize<axes=[2,3], {attributes}>(x, "", "", sizes)
        }}""",
        opset=19,
        **rest,
    )


CASES = {}
for mapping in MAPPINGS:
    for mode in ("linear", "cubic"):
        how = f'mode="{mode}", coordinate_transformation_mode="{mapping}"'
        CASES[f"{mode} {mapping} by 2"] = scaled(how, 1, 1, 2, 2)
        CASES[f"{mode} {mapping} by fractions"] = scaled(how, 1, 1, 0.6, 1.3, least=2)
        CASES[f"{mode} {mapping} to sizes"] = like_another(how)
for mapping in ("half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn"):
    for rounding in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"):
        how = f'nearest_mode="{rounding}", coordinate_transformation_mode="{mapping}"'
        CASES[f"{rounding} {mapping} by 3"] = scaled(how, 1, 1, 1, 3)
        CASES[f"{rounding} {mapping} to sizes"] = like_another(how, static="_" not in rounding)

CASES |= {
    "too little to grow": scaled('mode="linear"', 1, 1, 1.25, 1.25),
    "rows beside padded rows": scaled('mode="linear"', 1, 1, 2, shape="b,2,w"),
    "channels last": scaled('mode="linear"', 1, 2, 1, 1, shape="b,h,w,c"),
    "only the batch is padded": scaled(
        'mode="linear", antialias=1', 1, 1, 0.5, 0.5, shape="b,2,6,6"
    ),
    "antialias": scaled('mode="linear", antialias=1', 1, 1, 0.5, 0.5, least=2, static=False),
    "outside excluded": like_another('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5'),
    "not smaller": like_another(
        'mode="linear", keep_aspect_ratio_policy="not_smaller"', static=False
    ),
    "not larger": like_another(
        'mode="linear", keep_aspect_ratio_policy="not_larger"', least=3, static=False
    ),
    "twice its own size": Case(
        """(float[b,2,h,w] x) => (y) <int64[4] k = {1,1,2,2}> {
            shape = Shape(x)
            sizes = Mul(shape, k)
            y = Resize<mode="linear">(x, "", "", sizes)
        }"""
    ),
    "opset 10": Case(
        """(float[b,2,h,w] x) => (y) <float[4] s = {1,1,0.75,1.5}> { y = Resize(x, s) }""",
        opset=10,
        least=2,
    ),
    "Upsample": Case(
        """(float[b,2,h,w] x) => (y, z) <float[4] s = {1,1,1.5,1.5}> {
            y = Upsample(x, s)
            z = Upsample<mode="linear">(x, s)
        }""",
        opset=9,
    ),
}
