"""`buckets=`: the only combinations of some dims' sizes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dynshape._compile.passes import Analysis
from dynshape._compile.planning.selection import select
from dynshape._config.buckets import Fixed
from dynshape._config.settings import Combination, Setting, Source
from dynshape._errors import ConfigError
from dynshape._plan import Signature
from dynshape._sizes import Variable, atom_of


@dataclass(frozen=True)
class Resolved:
    """A combination by the names of one plan's dims."""

    sizes: Mapping[str, int]
    unknown: Sequence[Setting]  # What selects none of them, such as a dim of another branch.


def resolved(
    signature: Signature, combinations: Sequence[Combination], analysis: Analysis | None = None
) -> list[Resolved]:
    """An analysis adds the dims that the data decides, and tells which dims are one."""
    result = []
    for combination in combinations:
        sizes, unknown = dict[str, int](), []
        for setting in combination:
            assert isinstance(setting.buckets, Fixed)
            names = list(select(signature, [setting])[0])
            if analysis:
                names = names or [analysis.dim_named(setting.key)]
                names = [_leader(analysis, name) for name in names if name in analysis.sizes]
            unknown += [] if names else [setting]
            for name in names:
                sizes[name] = max(sizes.get(name, 0), setting.buckets.sizes[0])
        result.append(Resolved(sizes, unknown))
    return result


def as_settings(combinations: Sequence[Resolved]) -> dict[str, Setting]:
    """Each dim's own sizes, which give it its maximum."""
    sizes: dict[str, set[int]] = {}
    for combination in combinations:
        for name, size in combination.sizes.items():
            sizes.setdefault(name, set()).add(size)
    return {
        name: Setting(name, Fixed(tuple(sorted(own))), Source.ARGUMENT, "buckets")
        for name, own in sizes.items()
    }


def of_stage(combinations: Sequence[Resolved], dims: Collection[str]) -> list[dict[str, int]]:
    """Those that give a size to each of these dims that any names. None if none is named.

    A session's own list mixes the buckets of its stages and branches, so each picks out its own.
    """
    named = [name for name in dims if any(name in each.sizes for each in combinations)]
    whole = [each for each in combinations if each.sizes.keys() >= {*named}]
    if not whole and named:
        raise ConfigError(f"buckets: no entry has a size for each of {', '.join(named)}.")
    own = [each for each in whole if not each.unknown and len(each.sizes) == len(named)]
    distinct = dict.fromkeys(tuple(each.sizes[name] for name in named) for each in own or whole)
    return [dict(zip(named, sizes, strict=True)) for sizes in distinct if named]


def _leader(analysis: Analysis, name: str) -> str:
    same = atom_of(analysis.sizes[name])
    return same.name if isinstance(same, Variable) else name
