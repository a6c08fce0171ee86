import numpy as np

from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates

_SCALES = (2.0, 0.5, 1.0, 3.0, 1.5, 4.0, 0.25, 1.25, 0.6, 2.3)
_ROUNDINGS = (None, "floor", "ceil", "round_prefer_floor", "round_prefer_ceil")


def _resized_axes(g, rank, mode):
    """Mostly those that onnxruntime interpolates along."""
    if mode in (None, "nearest") or g.chance(0.1):
        return g.sample(range(rank), g.integer(1, rank))
    return [1, 2] if rank == 4 and g.chance(0.2) else [*range(2 if rank > 3 else 0, rank)]


@generates("Upsample")
def upsample(g):
    x, mode = g.tensor(rank=(1, 5)), g.choice(None, "nearest", "linear")
    axes = _resized_axes(g, x.rank, mode)
    g.may_answer_refusals |= mode == "linear"
    scales = [max(g.choice(*_SCALES), 1.0) if axis in axes else 1.0 for axis in range(x.rank)]
    g.node(x, scales=scales, mode=mode)


@generates("Resize")
def resize(g):
    mode = g.choice(None, "nearest", "linear", "linear", *["cubic"] * (g.version > 10))
    x = g.tensor([None] * g.choice(2, 4)) if mode == "cubic" else g.tensor(rank=(1, 5))
    moved = _resized_axes(g, x.rank, mode)
    g.may_answer_refusals |= mode in ("linear", "cubic")  # The kernels take only some axes.
    axes = g.sample(moved, len(moved)) if g.version >= 18 and g.chance(0.3) else None
    named = axes or range(x.rank)
    scales = [g.choice(*_SCALES) if axis in moved else 1.0 for axis in named]
    if g.version == 10:
        return g.node(x, scales=scales, mode=mode)
    mappings = [None, "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
    mappings += ["tf_crop_and_resize", "tf_half_pixel_for_nn"]
    mapping = g.choice(*mappings, *["half_pixel_symmetric"] * (g.version >= 19))
    absent = np.zeros(0, np.float32) if g.version == 11 or g.chance(0.3) else None
    roi, sizes = absent, None
    if mapping == "tf_crop_and_resize":
        ends = [g.choice((0.25, 0.75), (-0.25, 1.0)) if i in moved else (0, 1) for i in named]
        roi = np.array(ends, np.float32).T.ravel()
    if g.chance(0.4):
        scales, sizes = (
            absent,
            [_target(g, x.shape[i]) if i in moved else x.shape[i] for i in named],
        )
    return g.node(
        x,
        roi=roi,
        scales=scales,
        sizes=sizes,
        axes=axes and [axis - x.rank * g.chance(0.3) for axis in axes],
        mode=mode,
        coordinate_transformation_mode=mapping,
        nearest_mode=g.choice(*_ROUNDINGS),
        keep_aspect_ratio_policy=sizes and g.choice(None, None, "not_larger", "not_smaller"),
        antialias=g.maybe(1, 0.3 * (mode in ("linear", "cubic"))),
        exclude_outside=g.maybe(1, 0.3 * (mode == "cubic") + 0.03),
        cubic_coeff_a=g.maybe(-0.5),
    )


def _target(g, size):
    return g.choice(size * 2, g.integer(1, 9), g.dim(), size // 2, size * 3, size + 1, size)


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
