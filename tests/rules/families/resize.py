from tests.rules.cases import Case

SMOOTH = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric"]
NEAREST = [
    ("asymmetric", "floor"),
    ("asymmetric", "round_prefer_ceil"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "ceil"),
    ("align_corners", "round_prefer_ceil"),
    ("tf_half_pixel_for_nn", "floor"),
]


def scaled(attributes, scales, shape="1,2,h,w", **rest):
    return Case(f"float[{shape}] x", f'Resize<{attributes}>(x, "", {scales})', 19, **rest)


def like_another(attributes, **rest):
    nodes = f's = Shape(other); y = Resize<axes=[2,3], {attributes}>(x, "", "", s)'
    return Case("float[1,2,h,5] x, float[4,w] other", nodes, 19, **rest)


CASES = [
    scaled('mode="linear"', "[1.0,1,1.25,1.25]"),
    scaled('mode="linear"', "[1.0,1,0.6,1.3]"),
    scaled('mode="cubic"', "[1.0,1,0.6,1.3]"),
    scaled('mode="linear"', "[1.0,1,2]", "b,2,w"),
    scaled('mode="linear"', "[1.0,2,1,1]", "2,h,w,c"),
    scaled('mode="linear"', "[1.0,1,2,1,2]", "b,1,2,h,w"),
    scaled('mode="linear", antialias=1', "[1.0,1,0.5,0.5]", "b,2,6,6"),
    scaled('mode="linear", antialias=1', "[1.0,1,0.5,0.5]"),
    like_another('mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5'),
    like_another('mode="linear", keep_aspect_ratio_policy="not_smaller"'),
    like_another('mode="linear", keep_aspect_ratio_policy="not_larger"'),
    Case(
        "float[b,2,h,w] x",
        'n = Shape(x); s = Mul(n, [1,1,2,2]); y = Resize<mode="linear">(x, "", "", s)',
    ),
    Case("float[2,n] x", 'n = Shape(x); s = Sub([4,12], n); y = Resize(x, "", "", s)'),
    Case("uint8[1,h,w,3] x", 'Resize<mode="linear">(x, "", [1.0,2,0.5,1])'),
    Case(
        "float[b,1,6,6] x",
        """Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize", axes=[2,3]>(
            x, [0.1,0.2,0.8,1.2], "", [3,3])""",
    ),
    Case("uint8[1,2,h,w] x", 'Resize(x, "", "", [1,2,5,3])'),
    Case("float[1,2,h,w] x", "Resize(x, [1.0,1,0.75,1.5])", opset=10),
    Case("float[1,2,h,w] x", 'Upsample<mode="linear">(x, [1.0,1,1.5,1.5])', opset=9),
    Case("float[1,2,h,w] x", "Upsample<scales=[1.0,1.0,2.0,1.5]>(x)", opset=8),
]
for mode, mapping in [("cubic", "half_pixel"), *(("linear", each) for each in SMOOTH)]:
    how = f'mode="{mode}", coordinate_transformation_mode="{mapping}"'
    CASES += [scaled(how, "[1.0,1,2,2.5]"), like_another(how)]
for mapping, rounding in NEAREST:
    how = f'nearest_mode="{rounding}", coordinate_transformation_mode="{mapping}"'
    CASES += [scaled(how, "[1.0,1,2,3]"), like_another(how)]
