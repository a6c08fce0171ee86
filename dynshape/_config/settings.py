"""The `dims` argument and the environment, read into one list of settings.

This is the only module that reads the environment.
"""

import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Literal, Self

from dynshape._config.buckets import (
    MOST_BUCKETS_PER_DIM,
    Buckets,
    Fixed,
    parse_buckets,
    parse_size,
    split_sizes,
)
from dynshape._errors import ConfigError

_INDEX = "ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX"
_MAXIMUM = "ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE"
_MAX_BATCH = "ORT_MIGRAPHX_MAX_DYNAMIC_BATCH"
_BATCHES = "ORT_MIGRAPHX_COMPILE_BATCHES"
_PAD = "ORT_MIGRAPHX_STATIC_PAD_SEQ"
_PAD_LENGTH = "ORT_MIGRAPHX_STATIC_PAD_SEQ_LEN"
_PAD_INPUTS = "ORT_MIGRAPHX_STATIC_PAD_INPUTS"
_PAD_OUTPUTS = "ORT_MIGRAPHX_STATIC_PAD_OUTPUTS"

_ON = ("1", "true", "on", "yes", "enable", "enabled")
_OFF = ("0", "false", "off", "no", "disable", "disabled")


class SettingSource(IntEnum):
    """Where a setting came from. For each dim, the lowest wins."""

    ARGUMENT = 0
    DYNSHAPE_DIMS = 1
    MIGRAPHX = 2
    SESSION_OPTIONS = 3
    DEFAULT = 4


# A setting's role. "maximum": it comes from ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE. "first": its size is
# only the first bucket, and the open ladder follows. "tokens": a size of 1 has graphs of its own.
Role = Literal["", "maximum", "first", "tokens"]


@dataclass(frozen=True)
class Setting:
    """The buckets of the axes that `key` selects: a dim name, `input:axis`, or an axis number."""

    key: str | int
    buckets: Buckets
    source: SettingSource
    where: str  # How errors name it.
    optional: bool = False  # Whether a model without such an axis simply ignores it.
    role: Role = ""


Combination = tuple[Setting, ...]  # An entry of `buckets`: one size for each of its dims.


@dataclass(frozen=True)
class Environment:
    """What the environment variables say."""

    settings: tuple[Setting, ...] = ()
    padded_inputs: tuple[str, ...] = ()  # As `name:axis`; these two serve static sessions.
    padded_outputs: tuple[str, ...] = ()
    cache_dir: str | None = None
    dump_dir: str | None = None

    @classmethod
    def read(cls) -> Self:
        padding = _is_on(_PAD)
        return cls(
            settings=(*_own_dims(), *_maxima(), *_batches(), *(_sequence() if padding else ())),
            padded_inputs=_axis_list(_PAD_INPUTS) if padding else (),
            padded_outputs=_axis_list(_PAD_OUTPUTS) if padding else (),
            cache_dir=_variable("DYNSHAPE_CACHE_DIR"),
            dump_dir=_variable("DYNSHAPE_DUMP_DIR"),
        )


def provider_variable(name: str) -> str | None:
    """A variable that a provider reads for itself, exactly as the provider sees it."""
    return os.environ.get(name) or None


def from_argument(dims: Mapping[Any, object] | str | None) -> tuple[Setting, ...]:
    """Read `dims`: a mapping, or text in the syntax of DYNSHAPE_DIMS."""
    if dims is None:
        return ()
    if isinstance(dims, str):
        return parse_dims(dims, SettingSource.ARGUMENT, "dims")
    if not isinstance(dims, Mapping):
        raise ConfigError(
            f"dims must map dims to buckets, such as {{'sequence_length': 128}}; got {dims!r}."
        )
    settings = []
    for key, value in dims.items():
        where = f"dims[{key!r}]"
        settings.append(
            Setting(_key(key, where), parse_buckets(value, where), SettingSource.ARGUMENT, where)
        )
    return tuple(settings)


def from_combinations(
    buckets: Iterable[Mapping[Any, object] | str] | None,
) -> tuple[Combination, ...]:
    """Read `buckets`. An entry is a mapping, or text such as `height=736,width=1280`."""
    example = "such as [{'height': 736, 'width': 1280}, {'height': 1280, 'width': 736}]"
    if isinstance(buckets, Mapping | str | bytes) or not isinstance(buckets, Iterable | None):
        raise ConfigError(f"buckets is a list of combinations, {example}; got {buckets!r}.")
    combinations = []
    for index, entry in enumerate(buckets or ()):
        where = f"buckets[{index}]"
        if index >= MOST_BUCKETS_PER_DIM:
            raise ConfigError(f"buckets lists more than {MOST_BUCKETS_PER_DIM}. List fewer.")
        if isinstance(entry, str):
            settings = parse_dims(
                ";".join(split_sizes(entry, where)), SettingSource.ARGUMENT, where
            )
            entry = {setting.key: str(setting.buckets) for setting in settings}
        if not isinstance(entry, Mapping):
            raise ConfigError(f"{where} must map dims to sizes, {example}; got {entry!r}.")
        combination = []
        for key, size in entry.items():
            here = f"{where}[{key!r}]"
            buckets_of_one = Fixed((parse_size(size, here, least=0),))
            combination.append(
                Setting(_key(key, here), buckets_of_one, SettingSource.ARGUMENT, here)
            )
        combinations.append(tuple(combination))
    return tuple(combinations)


def _key(key: object, where: str) -> str | int:
    if isinstance(key, bool) or not isinstance(key, str | numbers.Integral):
        raise ConfigError(f"{where}: a key is a dim name, 'input:axis' or an axis number.")
    return key if isinstance(key, str) else parse_size(key, where, least=0)


def parse_dims(text: str, source: SettingSource, where: str) -> tuple[Setting, ...]:
    """Read `batch_size=1,4;sequence_length=auto:512`."""
    settings = []
    for entry in filter(str.strip, text.split(";")):
        name, _, value = map(_unquote, _unquote(entry).rpartition("="))
        if not name:
            raise ConfigError(
                f"{where}: {entry.strip()!r} is not NAME=BUCKETS, such as sequence_length=16,64."
            )
        here = f"{where} ({name})"
        key = int(name) if name.isascii() and name.isdigit() else name
        settings.append(Setting(key, parse_buckets(value, here), source, here))
    return tuple(settings)


def _unquote(text: str) -> str:
    text = text.strip()
    while len(text) > 1 and text[0] == text[-1] in "'\"" and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


def _variable(name: str) -> str | None:
    return _unquote(os.environ.get(name, "")) or None


def _numbers(name: str, least: int = 1) -> list[int]:
    text = _variable(name)
    parts = split_sizes(text, name) if text else []
    return [parse_size(_unquote(part), name, least) for part in parts]


def _number(name: str, least: int = 1) -> int | None:
    text = _variable(name)
    return parse_size(text, name, least) if text else None


def _is_on(name: str) -> bool:
    text = (_variable(name) or "off").lower()
    if text not in _ON + _OFF:
        raise ConfigError(f"{name}: {text!r} is neither on nor off. Use 1 or 0.")
    return text in _ON


def _axis_list(name: str) -> tuple[str, ...]:
    axes = []
    for entry in filter(None, map(_unquote, (_variable(name) or "").split(","))):
        tensor, colon, axis = entry.rpartition(":")
        axes.append(f"{tensor.strip()}:{parse_size(axis, name, 0)}" if colon else f"{entry}:1")
    return tuple(axes)


def _own_dims() -> tuple[Setting, ...]:
    return parse_dims(
        _variable("DYNSHAPE_DIMS") or "", SettingSource.DYNSHAPE_DIMS, "DYNSHAPE_DIMS"
    )


def _maxima() -> Iterator[Setting]:
    axes, sizes = _numbers(_INDEX, least=0), _numbers(_MAXIMUM)
    if bool(axes) != bool(sizes):
        given, missing = (_INDEX, _MAXIMUM) if axes else (_MAXIMUM, _INDEX)
        raise ConfigError(f"{given} is set, but {missing} is not. Set both, or neither.")
    if len(sizes) not in (1, len(axes)):
        raise ConfigError(
            f"{_MAXIMUM} has {len(sizes)} sizes for the {len(axes)} in {_INDEX}. "
            "Give one size for all, or one for each."
        )
    for axis, size in zip(axes, sizes * len(axes), strict=False):
        where = f"{_INDEX} with {_MAXIMUM}"
        yield Setting(axis, Fixed((size,)), SettingSource.MIGRAPHX, where, role="maximum")


def _batches() -> Iterator[Setting]:
    """Buckets for the batch. They equal MIGraphX's own, so it never pads a second time."""
    maximum, listed = _number(_MAX_BATCH, least=0), _numbers(_BATCHES)
    if listed:
        yield Setting(
            0, parse_buckets(listed, _BATCHES), SettingSource.MIGRAPHX, _BATCHES, optional=True
        )
    elif maximum:
        powers = [2**n for n in range((maximum - 1).bit_length() + 1)]
        buckets = parse_buckets(powers, _MAX_BATCH)
        yield Setting(0, buckets, SettingSource.MIGRAPHX, _MAX_BATCH, optional=True)


def _sequence() -> Iterator[Setting]:
    length = _number(_PAD_LENGTH)
    if length is None:
        raise ConfigError(f"{_PAD} is on, but {_PAD_LENGTH} is not set. Set it to the length.")
    named = _axis_list(_PAD_INPUTS)
    where = f"{_PAD_INPUTS} with {_PAD_LENGTH}" if named else _PAD_LENGTH
    keys: tuple[str | int, ...] = named or (1,)
    for key in keys:
        yield Setting(key, Fixed((length,)), SettingSource.MIGRAPHX, where)
