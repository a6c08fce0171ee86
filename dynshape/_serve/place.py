"""Where pieces lie in the arrays of a graph, as a list of copies."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dynshape._errors import ConfigError
from dynshape._plan import Port, Signature
from dynshape._plan.merging import MergedForm, MergedPort, RunSizes
from dynshape._plan.signature import Sizes
from dynshape._plan.values import SizeTensor, blank
from dynshape._sizes import Point, Size, at_bucket

Region = tuple[Any, ...]  # An index into an array that gives a view.
Shape = tuple[int, ...]

_LARGE = 1 << 21  # Elements.


class Allocation(NamedTuple):
    dtype: np.dtype[Any]
    shape: Shape
    fill: Any


@dataclass(frozen=True, slots=True, eq=False)
class Layout:
    """How pieces of some sizes lie in one bucket."""

    inputs: Mapping[str, Allocation]
    size_inputs: Mapping[str, NDArray[Any]]
    copies: Sequence[tuple[str, Region, int]]  # An input, a region of it, and the piece to copy.
    results: Sequence[Mapping[str, Region | None]]  # For each piece. None is a whole output.
    real_elements: int
    padded_elements: int
    repeats: Sequence[tuple[str, Region, Region]] = ()  # An input, a region, and what it repeats.
    unpadded: tuple[str, ...] = ()  # Inputs that are passed as they are.

    @property
    def is_large(self) -> bool:
        """Whether the memory of its arrays matters more than the time to make them anew."""
        return self.padded_elements > _LARGE

    def first_piece(self) -> dict[str, tuple[Shape, np.dtype[Any]]]:
        """The shape and type of each input of the first piece."""
        own = (
            (self.inputs[name], name, region) for name, region, piece in self.copies if not piece
        )
        return {n: (np.broadcast_to(0, x.shape)[region].shape, x.dtype) for x, n, region in own}


def in_corner(
    inputs: Mapping[str, Port],
    outputs: Mapping[str, Port],
    size_inputs: Sequence[SizeTensor],
    point: Point,
    fills: Mapping[str, Any],
) -> Layout:
    """One piece, in the leading corner of each array."""
    known: dict[tuple[Size, ...], tuple[Shape, Shape]] = {}

    def real_and_allocated(shape: tuple[Size, ...]) -> tuple[Shape, Shape]:
        if shape not in known:
            known[shape] = tuple(map(point, shape)), tuple(point(at_bucket(n)) for n in shape)
        return known[shape]

    allocations, copies, elements = {}, [], 0
    for name, x in inputs.items():
        if x.dtype is not None and x.shape is not None:
            real, allocated = real_and_allocated(x.shape)
            allocations[name] = Allocation(x.dtype, allocated, fills.get(name, blank(x.dtype)))
            copies.append((name, (*map(slice, real), ...), 0))
            elements += math.prod(real)
    regions: dict[str, Region | None] = {}
    for name, y in outputs.items():
        real, allocated = real_and_allocated(y.shape or ())
        regions[name] = None if real == allocated else tuple(map(slice, real))
    return Layout(
        allocations,
        {formula.name: formula.evaluate(point) for formula in size_inputs},
        copies,
        [regions],
        elements,
        sum(math.prod(each.shape) for each in allocations.values()),
        unpadded=tuple(name for name in inputs if name not in allocations),
    )


def in_rows(
    merged: MergedForm,
    bucket: Sizes,
    rows: Sequence[Sequence[Sizes]],
    idle: Mapping[int, Sizes] | None = None,
) -> Layout:
    """Pieces of these sizes, in the rows of a merged graph. Any row may be empty.

    A row or a segment that is left over repeats the first piece's, so it can fail only if that one
    does. `idle` gives some empty rows sizes of their own.
    """
    point = Point(bucket)
    rows = [*rows, *[()] * (point(merged.rows) - len(rows))]
    first, others = next(filter(None, rows)), {n: [sizes] for n, sizes in (idle or {}).items()}
    run_sizes = RunSizes(
        merged, bucket, [row or others.get(n, first) for n, row in enumerate(rows)]
    )
    starts = {size: run_sizes.starts(size).tolist() for size in merged.packed_sizes}
    copies: list[tuple[str, Region, int]] = []
    results: list[dict[str, Region | None]] = []
    elements = 0
    for row, pieces in enumerate(rows):
        for segment, sizes in enumerate(pieces, row * run_sizes.segments):
            entries, real = {"run": 0, "row": row, "segment": segment}, Point(sizes)
            own = {size: each[segment] for size, each in starts.items()}
            for name, x in merged.inputs.items():
                copies.append((name, _region(x, entries[x.per], own, real), len(results)))
                elements += math.prod(map(real, x.shape))
            results.append({})
            for y, names in merged.alike_outputs.items():
                results[-1] |= dict.fromkeys(names, _region(y, entries[y.per], own, real))
    allocations = {
        name: Allocation(x.dtype, tuple(map(point, x.allocated)), blank(x.dtype))
        for name, x in merged.inputs.items()
    }
    taken = [len(pieces) for pieces in rows]
    return Layout(
        allocations,
        {name: each.evaluate(run_sizes) for name, each in merged.size_inputs.items()},
        copies,
        results,
        elements,
        sum(math.prod(each.shape) for each in allocations.values()),
        [(n, *pair) for n, x in merged.inputs.items() for pair in _repeats(x, run_sizes, taken)],
    )


def _region(x: MergedPort, entry: int, starts: Mapping[Size, int], real: Point) -> Region:
    firsts = [0 if size is None else starts[size] for size in x.packed]
    if x.batch_axis is not None:
        firsts[x.batch_axis] = entry
    region = (slice(first, first + real(n)) for first, n in zip(firsts, x.shape, strict=True))
    has_extra_axis = x.batch_axis is None and x.per != "run"
    return *[entry] * has_extra_axis, *region, ...


def _repeats(
    x: MergedPort, run_sizes: RunSizes, taken: Sequence[int]
) -> Iterator[tuple[Region, Region]]:
    def entries(start: int, stop: int) -> Region:
        return *[slice(None)] * (x.batch_axis or 0), slice(start, stop)

    if x.per == "run":
        return
    each = run_sizes.segments if x.per == "segment" else 1
    for row, count in enumerate(taken):
        if 0 < count < each:
            yield entries(row * each + count, (row + 1) * each), entries(row * each, row * each + 1)
    first = next(row for row, count in enumerate(taken) if count)
    source = entries(first * each, (first + 1) * each)
    for is_taken, group in groupby(range(len(taken)), key=lambda row: taken[row] > 0):
        empty = [] if is_taken else list(group)
        if empty and each == 1:  # One copy fills them all.
            yield entries(empty[0], empty[-1] + 1), source
        for row in empty if each > 1 else ():
            yield entries(row * each, (row + 1) * each), source


def check_fills(signature: Signature, pad_values: Mapping[str, Any]) -> None:
    tensors = {name: x.dtype for name, x in signature.inputs.items() if x.dtype is not None}
    for name, value in pad_values.items():
        if name not in tensors:
            raise ConfigError(f"pad_values: no input is {name!r}. The inputs are {[*tensors]}.")
        try:
            stored = np.array(value, tensors[name]).reshape(()).item()
            fits = tensors[name].kind == "f" or stored == value
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits or value is None or isinstance(value, str) != (tensors[name].kind == "O"):
            raise ConfigError(f"pad_values[{name!r}]: {value!r} is not one {tensors[name]} value.")
