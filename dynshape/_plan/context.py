"""One context size for every graph of a decoder.

The context is the dim that is the sum of the cached positions and the new ones. If it were held
at its bucket, each graph would have a cache of another length, and none would take a long cache
with a short piece. So it follows the other two, and hands its buckets to the cache.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace

from dynshape._analysis import Analysis, Signature
from dynshape._analysis.ties import summands
from dynshape._config.buckets import Fixed, Follows
from dynshape._config.settings import Setting
from dynshape._sizes import all_dims, dim, parse


def without_remainders(signature: Signature, chosen: Mapping[str, Setting]) -> dict[str, Setting]:
    """Read `past="1024 - seq"` as a context of 1024, since few requests would fill it exactly."""
    sizes, settings = {name: dim(name) for name in signature.dims}, dict(chosen)
    for name, setting in chosen.items():
        if isinstance(setting.buckets, Follows):
            formula = parse(setting.buckets.formula, sizes, setting.where)
            for other in all_dims([formula]) & chosen.keys() - {name}:
                if isinstance(context := formula + dim(other), int) and context > 0:
                    settings[name] = replace(setting, buckets=Fixed((context,)))
    return settings


def with_context(
    analysis: Analysis, chosen: Mapping[str, Setting], state: Collection[str]
) -> dict[str, Setting]:
    """The settings, with those of the context for a cache that has none of its own."""

    def weight(name: str) -> tuple[bool, int, bool]:
        """The cache is state, or else has more axes than the new tokens, or else has no setting."""
        inputs = [each for each, _, dim_name in analysis.signature.axes() if dim_name == name]
        ranks = (len(each.shape or ()) for each in inputs)
        return any(each.name in state for each in inputs), max(ranks, default=0), name not in chosen

    settings = dict(chosen)
    for name, setting in chosen.items():
        if not isinstance(setting.buckets, Follows) and (both := summands(analysis.sizes[name])):
            settings.setdefault(max(both, key=weight), setting)
    return settings
