"""`buckets=`: the only combinations of some dims' sizes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from dynshape._compile.passes import Analysis
from dynshape._compile.planning.selection import select
from dynshape._config.buckets import Fixed
from dynshape._config.settings import Combination, Setting, SettingSource
from dynshape._errors import ConfigError
from dynshape._plan import Signature
from dynshape._sizes import Variable, atom_of


@dataclass(frozen=True)
class Resolved:
    """One entry of `buckets=`, with its keys resolved to the dims of a case."""

    sizes: Mapping[str, int]
    unknown: Sequence[Setting]  # The keys that select no dim, such as those of another branch.


def resolved(
    signature: Signature, combinations: Sequence[Combination], analysis: Analysis | None = None
) -> list[Resolved]:
    """With an analysis, dims that the data decides are found too, and tied dims become one."""
    result = []
    for combination in combinations:
        sizes, unknown = dict[str, int](), []
        for setting in combination:
            assert isinstance(setting.buckets, Fixed)
            names = list(select(signature, [setting])[0])
            if analysis:
                names = names or [analysis.dim_named(setting.key)]
                names = [leader(analysis, name) for name in names if name in analysis.sizes]
            unknown += [] if names else [setting]
            for name in names:
                sizes[name] = max(sizes.get(name, 0), setting.buckets.sizes[0])
        result.append(Resolved(sizes, unknown))
    return result


def as_settings(combinations: Sequence[Resolved]) -> dict[str, Setting]:
    """A setting for each dim, with all the sizes that the combinations give it."""
    sizes: dict[str, set[int]] = {}
    for combination in combinations:
        for name, size in combination.sizes.items():
            sizes.setdefault(name, set()).add(size)
    return {
        name: Setting(name, Fixed(tuple(sorted(own))), SettingSource.ARGUMENT, "buckets")
        for name, own in sizes.items()
    }


def of_stage(combinations: Sequence[Resolved], dims: Collection[str]) -> list[dict[str, int]]:
    """The combinations that apply to a stage with these dims. Empty if none names any of them.

    A list from a session's statistics mixes the buckets of all its stages and branches. So a stage
    prefers the entries that name its dims and no others.
    """
    named = [name for name in dims if any(name in each.sizes for each in combinations)]
    whole = [each for each in combinations if each.sizes.keys() >= {*named}]
    if not whole and named:
        raise ConfigError(f"buckets: no entry has a size for each of {', '.join(named)}.")
    own = [each for each in whole if not each.unknown and len(each.sizes) == len(named)]
    distinct = dict.fromkeys(tuple(each.sizes[name] for name in named) for each in own or whole)
    return [dict(zip(named, sizes, strict=True)) for sizes in distinct if named]


def leader(analysis: Analysis, name: str) -> str:
    """The dim that this one is tied to, or else itself."""
    same = atom_of(analysis.sizes[name])
    return same.name if isinstance(same, Variable) else name
