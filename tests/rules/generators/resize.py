import numpy as np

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
