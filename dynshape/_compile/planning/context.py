"""One context size for every graph of a decoder.

The context is the dim that is the sum of the cached positions and the new ones. If the context had
buckets of its own, each number of new tokens would give the cache another length, and no graph
would take a long cache with few tokens. So the context follows the other two dims, and the cache
gets the context's buckets.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dynshape._compile.passes import Analysis
from dynshape._compile.planning.combinations import Resolved
from dynshape._config.buckets import Fixed, Follows
from dynshape._config.settings import Setting
from dynshape._errors import ConfigError
from dynshape._plan import Signature
from dynshape._plan.values import Requirement
from dynshape._sizes import Point, all_dims, dim, parse, summands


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
    analysis: Analysis,
    chosen: Mapping[str, Setting],
    combinations: Sequence[Resolved],
    state: Collection[str],
) -> tuple[dict[str, Setting], list[Resolved]]:
    """The settings and combinations, with the context's sizes for a cache that has none."""

    def weight(name: str) -> tuple[bool, int, bool]:
        """The cache is state, or else has more axes than the new tokens, or else has no setting."""
        inputs = [each for each, _, dim_name in analysis.signature.axes() if dim_name == name]
        ranks = (len(each.shape or ()) for each in inputs)
        return any(each.name in state for each in inputs), max(ranks, default=0), name not in chosen

    settings, joint = dict(chosen), list(combinations)
    for name, setting in chosen.items():
        both = sorted(summands(analysis.sizes[name]), key=weight)
        if not both or isinstance(setting.buckets, Follows) or both[1] in chosen:
            continue
        tokens, cache = both
        pieces = chosen[tokens].buckets if tokens in chosen else None
        most = pieces.sizes[-1] if isinstance(pieces, Fixed) else 1
        lengths = {}
        settings[cache] = setting
        if isinstance(setting.buckets, Fixed):
            for context in setting.buckets.sizes:
                lengths[context] = _cache_length(analysis, setting, context, cache, tokens, most)
            settings[cache] = replace(setting, buckets=Fixed(tuple(sorted({*lengths.values()}))))
        joint = [
            replace(each, sizes={**each.sizes, cache: lengths[each.sizes[name]]})
            if name in each.sizes
            else each
            for each in joint
        ]
    return settings, joint


def _cache_length(
    analysis: Analysis, setting: Setting, context: int, cache: str, tokens: str, most: int
) -> int:
    """The cache's bucket: the context, or one less if the model needs room for a new token."""

    def broken(length: int) -> Requirement | None:
        bucket = {cache: length, tokens: most}
        for each in analysis.requirements:
            dims = all_dims([each.condition])
            is_ours = cache in dims and dims <= bucket.keys() and not each.real_only
            if is_ours and not Point(bucket)(each.condition):
                return each
        return None

    if not broken(context):
        return context
    if context > 1 and not broken(context - 1):
        return context - 1
    raise ConfigError(
        f"{setting.where}: a graph for {most} new positions on a cache of {context} cannot be "
        f"made, since {broken(context)}. Use a smaller context, or give {cache} buckets of its own."
    )
