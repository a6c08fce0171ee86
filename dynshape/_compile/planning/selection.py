"""Which dims each setting selects."""

from collections.abc import Iterable

from dynshape._config.settings import Setting, SettingSource
from dynshape._errors import ConfigError
from dynshape._plan import Signature


def select(
    signature: Signature, settings: Iterable[Setting]
) -> tuple[dict[str, Setting], list[Setting]]:
    """The setting that wins for each dim, and the settings that select none."""
    chosen: dict[str, Setting] = {}
    unmatched = []
    for setting in sorted(settings, key=lambda each: each.source):
        if not (dims := _selected(signature, setting)):
            unmatched.append(setting)
        for dim_name in dims:
            first = chosen.setdefault(dim_name, setting)
            if first.source == setting.source and first.buckets != setting.buckets:
                raise ConfigError(
                    f"{first.where} and {setting.where} both select {dim_name}, and disagree "
                    f"({first.buckets} against {setting.buckets}). Keep one."
                )
    return chosen, unmatched


def _selected(signature: Signature, setting: Setting) -> list[str]:
    def matching(key: str | int, fold: bool = False) -> list[str]:
        found = []
        for each, axis, dim_name in signature.axes():
            names = [each.declared[axis], f"{each.name}:{axis}"]
            if key == axis or key in [name.lower() if fold else name for name in names]:
                found.append(dim_name)
        return found

    key = setting.key
    forgiving = isinstance(key, str) and setting.source is not SettingSource.ARGUMENT
    return matching(key) or (matching(str(key).lower(), fold=True) if forgiving else [])


def unknown_dim(
    signature: Signature, setting: Setting, from_data: Iterable[str] = ()
) -> ConfigError | None:
    """The error for a setting that selects nothing, unless a request may yet bring its axis."""
    key = setting.key
    unranked = [
        x.name for x in signature.inputs.values() if x.dtype is not None and x.shape is None
    ]
    name, _, axis = str(key).rpartition(":")
    if setting.optional or (unranked and axis.isdecimal() and name in ("", *unranked)):
        return None
    places: dict[str, list[str]] = {}
    for each, index, dim_name in signature.axes():
        places.setdefault(dim_name, []).append(f"{each.name}:{index}")
    listed = [n if [n] == axes else f"{n} ({', '.join(axes[:3])})" for n, axes in places.items()]
    listed += [f"{name} (from the data)" for name in from_data]
    fault = f"no input is dynamic on axis {key}" if isinstance(key, int) else f"no dim is {key!r}"
    if not listed:
        return ConfigError(
            f"{setting.where}: {fault}; every input of this model has a fixed shape. To pad "
            "requests up to it, use dynshape.wrap(session, padding='plain', axes=...)."
        )
    return ConfigError(f"{setting.where}: {fault}. The model's dims are {', '.join(listed)}.")
