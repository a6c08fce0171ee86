"""A cache and its new rows, kept in two parts, so that no graph copies the cache to append to it.

The parts are a second description of a tensor whose whole is emitted as usual. A reader that can
work on the parts does, and any other reads the whole. Steps that nothing reads are dropped.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from dynshape._compile.ir.facts import Tensor
from dynshape._sizes import Size, product


@dataclass(frozen=True, slots=True)
class Repeat:
    """A factor of an axis along which the elements only repeat."""

    count: Size


# For each axis, its factors from the outermost: axes of the parts, and repeats. None has size 1.
Arrangement = tuple[tuple[int | Repeat, ...], ...]


@dataclass(frozen=True, slots=True, eq=False)
class Parts:
    """`old` and `new`, joined along `axis`, then arranged, then multiplied by `scale`.

    Those last two are put off, since doing them would copy the cache.
    """

    old: Tensor
    new: Tensor
    axis: int
    arrangement: Arrangement
    scale: float = 1

    @classmethod
    def of(cls, old: Tensor, new: Tensor, axis: int) -> Self:
        axes = range(old.rank)
        return cls(old, new, axis, tuple(() if old.shape[i] == 1 else (i,) for i in axes))

    @property
    def lengths(self) -> tuple[Size, Size]:
        return self.old.shape[self.axis], self.new.shape[self.axis]

    @property
    def seam(self) -> int:
        """The axis of the whole along which the parts are joined."""
        return self.arrangement.index((self.axis,))

    @property
    def is_plain(self) -> bool:
        return self.scale == 1 and self.arrangement == self.of(*self.halves, self.axis).arrangement

    @property
    def halves(self) -> tuple[Tensor, Tensor]:
        return self.old, self.new

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(product(map(self.size_of, factors)) for factors in self.arrangement)

    def size_of(self, factor: int | Repeat) -> Size:
        if isinstance(factor, Repeat):
            return factor.count
        return sum(self.lengths) if factor == self.axis else self.old.shape[factor]


@dataclass(frozen=True, slots=True, eq=False)
class Written:
    """An operator writes new positions along `axis` into the memory of its input `source`.

    Its output `result` is that memory, which is longer than the bucket to have room for them.
    """

    source: str
    result: Tensor
    axis: int


@dataclass(eq=False)
class Caches:
    """What one walk knows of the state of its model. Tensors go by their names."""

    state: Mapping[str, str | None] = field(default_factory=dict)  # Inputs, with their outputs.
    writable: frozenset[str] = frozenset()  # The inputs that their one reader may write into.
    largest: Mapping[str, int] = field(default_factory=dict)  # The last bucket of some dims.
    parts: dict[str, Parts] = field(default_factory=dict)
    dequantized: dict[str, Tensor] = field(default_factory=dict)  # The state that each was made of.
    written: dict[str, Written] = field(default_factory=dict)
    # The graph is only right for a request that leaves these scalars zero.
    must_be_zero: dict[str, Tensor] = field(default_factory=dict)

    def is_state(self, x: Tensor | None) -> bool:
        return x is not None and self.state.get(x.name) is not None

    def is_cache(self, x: Tensor | None) -> bool:
        """Whether `x` is state, as it was given or dequantised."""
        return x is not None and (self.is_state(x) or x.name in self.dequantized)

    def parts_of(self, x: Tensor | None) -> Parts | None:
        """The parts of `x`, if any. A tensor that a rule has given another shape has none."""
        found = self.parts.get(x.name) if x else None
        return found if x and found and found.shape == x.shape else None
