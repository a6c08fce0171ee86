"""The values that a dim can be given: which sizes it is padded to."""

import numbers
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile

from dynshape._errors import ConfigError, warn

LARGEST_SIZE = 2**31 - 1  # Real sizes reach the graph as int32.
MOST_BUCKETS_PER_DIM = 10_000

_FORMS = (
    "Give a size (128), sizes (16,64), 'adaptive', 'adaptive:512', 'auto', 'auto:512', 'exact' "
    "or a formula (past + seq)"
)


@dataclass(frozen=True)
class Fixed:
    """These sizes, in increasing order."""

    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return ",".join(map(str, self.sizes))


@dataclass(frozen=True)
class Auto:
    """The ladder, up to `maximum` or else to the model's own limit."""

    maximum: int | None = None

    def __str__(self) -> str:
        return "auto" if self.maximum is None else f"auto:{self.maximum}"


@dataclass(frozen=True)
class Adaptive(Auto):
    """Whichever sizes pay for their compiles, up to the same maximum."""

    def __str__(self) -> str:
        return "adaptive" if self.maximum is None else f"adaptive:{self.maximum}"


@dataclass(frozen=True)
class PerSize:
    """No padding: one compile per size."""

    def __str__(self) -> str:
        return "exact"


@dataclass(frozen=True)
class Follows:
    """A formula over other dims. It is parsed once the model's dim names are known."""

    formula: str

    def __str__(self) -> str:
        return self.formula


Buckets = Fixed | Auto | PerSize | Follows


def rungs() -> Iterator[int]:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 ...: from 8 on, no step pads by more than half."""
    yield from (1, 2, 4)
    power = 8
    while power <= LARGEST_SIZE:
        yield power
        yield power + power // 2
        power *= 2


def ladder(maximum: int) -> tuple[int, ...]:
    """The rungs below `maximum`, then `maximum` itself."""
    return (*takewhile(lambda size: size < maximum, rungs()), maximum)


def parse_buckets(value: object, where: str) -> Buckets:
    """Read one value of `dims`. `where` names it in errors, in the user's own words."""
    if isinstance(value, Buckets):
        return value
    if isinstance(value, str):
        return _parse_text(value.strip(), where)
    if isinstance(value, numbers.Number):
        return Fixed((parse_size(value, where),))
    if isinstance(value, Iterable) and not isinstance(value, bytes | dict):
        return _fixed(value, where)
    raise ConfigError(f"{where}: {value!r} does not describe buckets. {_FORMS}.")


def parse_size(value: object, where: str, least: int = 1) -> int:
    """A whole number from `least` up, given as a number or as text."""
    if isinstance(value, str) and re.fullmatch(r"\s*[+-]?[0-9]{1,30}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        grouped = isinstance(value, str) and re.search(r"[0-9]\W[0-9]{3}", value)
        advice = " Write it in digits only, with no thousands separator." if grouped else ""
        raise ConfigError(f"{where}: {value!r} is not a whole number.{advice}")
    if not least <= int(value) <= LARGEST_SIZE:
        raise ConfigError(f"{where}: {value} is not between {least} and {LARGEST_SIZE}.")
    return int(value)


def split_sizes(text: str, where: str) -> list[str]:
    """The entries of a list such as `16,64`, in which no comma may mark thousands.

    `1,024` is refused, since nobody writes 24 as 024. `8,192` is a valid list but spells a power of
    two, so it is read as a list with a warning. `1,128` is just a list.
    """
    if found := re.search(r"(?<![0-9])[1-9][0-9]{0,2}(,[0-9]{3})*?,0[0-9]{2}(,0..)*\b", text):
        raise ConfigError(
            f"{where}: {found[0]!r} seems to have a thousands separator, but a comma separates "
            "sizes. Write each size in digits only, such as 1024 or 16,64."
        )
    parts = text.split(",")
    for high, low in pairwise(parts):
        joined = re.fullmatch(r"\s*([1-9][0-9]{0,2}),([0-9]{3})\s*", f"{high},{low}")
        if joined and (whole := int(high + low)).bit_count() == 1:
            warn(
                f"{where}: '{joined[1]},{joined[2]}' is read as two sizes. For one, write {whole}. "
                "If two are meant, put a space after the comma."
            )
    return parts


def _parse_text(text: str, where: str) -> Buckets:
    word, colon, rest = (part.strip() for part in text.partition(":"))
    if kind := {"auto": Auto, "adaptive": Adaptive}.get(word.lower()):
        return kind(parse_size(rest, where) if colon else None)
    if text.lower() == "exact":
        return PerSize()
    if not text:
        raise ConfigError(f"{where} is empty. {_FORMS}.")
    if re.search(r"[^\W\d]", text):
        return Follows(text)
    if text[0] + text[-1] in ("[]", "()"):
        text = text[1:-1]
    return _fixed(split_sizes(text, where), where)


def _fixed(values: Iterable[object], where: str) -> Fixed:
    sizes = set()
    for count, value in enumerate(values, 1):
        if count > MOST_BUCKETS_PER_DIM:
            raise ConfigError(
                f"{where} lists more than {MOST_BUCKETS_PER_DIM} buckets. "
                "List fewer, or use 'exact' to compile each size."
            )
        sizes.add(parse_size(value, where))
    if not sizes:
        raise ConfigError(f"{where} lists no bucket. {_FORMS}.")
    return Fixed(tuple(sorted(sizes)))
