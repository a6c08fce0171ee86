"""What one walk accumulates: steps, formulas, requirements and ties."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from dynshape._compile.ir.dependence import Pairs
from dynshape._compile.ir.facts import (
    FINITE,
    MOST_KNOWN_ELEMENTS,
    Axis,
    DType,
    Fact,
    Tensor,
    axes_of,
    is_float,
    is_native,
    span_of,
)
from dynshape._compile.ir.parts import Caches
from dynshape._compile.ir.program import Program, Step, live
from dynshape._compile.ir.registry import Trait
from dynshape._config.target import Target
from dynshape._plan.values import Origin, Requirement, SizeTensor
from dynshape._sizes import Expr, Point, Scalar, Size, all_dims, has_positions, is_measured

_MOST_READ_ELEMENTS = 1 << 16  # Larger weights are left on disk, and presumed finite.


class Builder:
    """Collects the steps and assumptions of one walk.

    `witness` is a request that every assumption must fit. `trusts_nothing` forbids `trust`.
    """

    def __init__(
        self,
        opsets: Mapping[str, int],
        taken: Collection[str],
        target: Target,
        witness: Mapping[str, int] | None = None,
        trusts_nothing: bool = False,
    ) -> None:
        self.opsets = opsets
        self.steps: list[Step] = []
        self.requirements: list[Requirement] = []
        self.ties: list[Size] = []  # Differences that the graph forces to be zero.
        self.memo: ChainMap[Hashable, Tensor] = ChainMap()
        self.makers: dict[str, Step] = {}
        self.fed: set[str] = set()  # The inputs of the graph, and those of its subgraphs.
        self.extents: dict[Size, None] = {}  # The size of every axis, in order.
        self.decided: frozenset[str] = frozenset()  # Dims whose sizes chose what is emitted.
        self.unreliable: Origin | None = None
        self.unchecked: list[Step] = []  # No requirement says which sizes these accept.
        self.failed: set[Hashable] = set()  # Attempts that a rule need not make again.
        self.conditional = False
        self.trusts_nothing = trusts_nothing
        self.target = target
        self.presumed: list[str] = []  # The tensors that rules have presumed finite.
        self.trusted: dict[str, bool] = {}  # As `Program.trusted`.
        self.suspects: set[str] = set()  # Tensors that may not be finite, though the inputs are.
        self.failed_check: Tensor | None = None  # 1 if the data has failed any check so far.
        self.witness = witness
        self.caches = Caches()
        self.pairs: dict[str, Pairs] = {}
        # The statistics of the whole request, for the norm that is being walked, if it is tiled.
        self.statistics: Mapping[str, Tensor] = {}
        # Whether sizes that the data decides get room by their bounds: see `passes.bounding`.
        self.uses_upper_bounds = False
        self.compute: Callable[..., str] | None = None  # Emits a tensor of measured sizes.
        self._taken = taken
        self._numbers = itertools.count()
        self._size_tensors: dict[Hashable, SizeTensor] = {}
        self._literals: list[TensorProto] = []

    def name(self, base: str) -> str:
        while (name := f"{base}~{next(self._numbers)}") in self._taken:
            pass
        return name

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.makers.update(dict.fromkeys(step.outputs, step))

    def note(self, tensors: Iterable[Tensor]) -> None:
        """A bucket must have room for each of these."""
        for tensor in tensors:
            for axis in tensor.axes:
                self.extents.update(dict.fromkeys(axis.factors or (axis.size,)))

    def trust(self, tensor: Tensor) -> bool:
        """Rely on `tensor` being finite, if its span says so.

        Spans overlook overflow and NaN, so each run is checked: see `passes.trust`. If the trust
        was misplaced, the result of the present rule must hold a NaN.
        """
        if tensor.is_float and (self.trusts_nothing or not tensor.span):
            return False
        if tensor.is_float and not self._is_dequantized(tensor):
            self.presumed.append(tensor.name)
        return True

    def shown_in(self, result: Tensor, trusted: Tensor) -> Tensor:
        """Watch `result` for the NaN that shows misplaced trust, instead of the rule's own result.

        A softmax needs that, since its own result is also NaN for a row that is all masked.
        """
        if trusted.name in self.presumed:
            self.presumed.remove(trusted.name)
            self.trusted[result.name] = True
        return result

    def _is_dequantized(self, tensor: Tensor) -> bool:
        """Integers times a stored scale are finite for certain."""
        maker = self.makers.get(tensor.name)
        if not maker or Trait.DEQUANTIZES not in maker.traits:
            return False
        x, scale = maker.facts[:2]
        is_whole = isinstance(x, Tensor) and x.dtype.kind in "iu"
        return is_whole and isinstance(scale, Tensor) and scale.value is not None

    def witnessed(self, size: Size) -> int | None:
        if self.witness is None or not all_dims([size]) <= self.witness.keys():
            return None
        return Point(self.witness)(size)

    @contextmanager
    def subgraph(self, is_apart: bool = False) -> Iterator[list[Step]]:
        """Collect steps apart. They may never run, so what they assume ties no dims.

        If it `is_apart`, they share no repair with the steps so far, which may come after them.
        """
        outer = self.steps, self.memo, self.conditional
        self.memo = ChainMap() if is_apart else self.memo.new_child()
        self.steps, self.conditional = [], True
        try:
            yield self.steps
        finally:
            self.steps, self.memo, self.conditional = outer

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Forget what a rule assumed if it fails. The steps that it left are never used."""
        lists: list[list[Any]] = [self.requirements, self.ties, self.unchecked]
        lengths, decided = [*map(len, lists)], self.decided
        tables = [(table, len(table)) for table in (self.extents, self.memo.maps[0])]
        try:
            yield
        except Exception:
            for listed, length in zip(lists, lengths, strict=True):
                del listed[length:]
            self.decided = decided
            for table, length in tables:
                while len(table) > length:
                    table.popitem()
            raise

    def constant(self, values: Any, dtype: DType, *, shown: bool = True) -> Tensor:
        """A small tensor of numbers and real sizes.

        Pass `shown=False` if it only steers a repair, so that no real result depends on it.
        """
        array = np.array(values, object)
        elements = tuple(e.item() if isinstance(e, np.generic) else e for e in array.flat)
        span = None
        if not any(isinstance(element, Expr) for element in elements):
            with np.errstate(over="ignore"):
                typed = np.array(elements, dtype)
            elements, span = tuple(typed.tolist()), span_of(typed)
        dims = all_dims(elements) if shown else frozenset()
        name = self._formula(dtype, array.shape, elements, None, dims)
        value = np.array(elements, object).reshape(array.shape)
        known = value if value.size <= MOST_KNOWN_ELEMENTS else None
        return Tensor(name, dtype, axes_of(array.shape), span=span, value=known)

    def vector(
        self, formula: Scalar, axes: Sequence[Axis], dtype: DType, *, shown: bool = True
    ) -> Tensor:
        """A tensor with one long axis, which holds `formula` at each position."""
        shape = tuple(axis.size for axis in axes)
        dims = all_dims([formula, *shape]) if shown else frozenset()
        self.extents.update(dict.fromkeys(shape))
        return Tensor(self._formula(dtype, shape, (), formula, dims), dtype, tuple(axes))

    def shown_by(self, names: Collection[str]) -> set[str]:
        """The dims whose sizes or positions are shown by the size tensors among these names."""
        return {dim for x in self._size_tensors.values() if x.name in names for dim in x.shown}

    def positions_read_by(self, names: Iterable[str]) -> list[Tensor]:
        """The size tensors that vary by position, among the operands of these results."""
        vectors = self._size_tensors.values()
        varying = {x.name for x in vectors if x.along is not None and has_positions(x.along)}
        facts = (x for name in names if name in self.makers for x in self.makers[name].facts)
        return [x for x in facts if isinstance(x, Tensor) and x.name in varying]

    def is_on_sizes(self, tensors: Iterable[Fact | None]) -> bool:
        """Whether these follow from sizes and constants alone."""
        seen, pending = set[str](), [x.name for x in tensors if x]
        while pending:
            step = self.makers.get(name := pending.pop())
            if name in self.fed or (step and step.traits & (Trait.RANDOM | Trait.DEQUANTIZES)):
                return False
            new = {*step.reads()} - seen if step else set()
            pending += new
            seen |= new
        return True

    def literal(self, proto: TensorProto) -> Tensor:
        """A constant of a subgraph or a function, moved to the main graph."""
        copy = TensorProto()
        copy.CopyFrom(proto)
        copy.name = self.name(proto.name or "constant")
        self._literals.append(copy)
        self.suspect_unbounded([x := stored(copy, lambda: numpy_helper.to_array(copy))])
        return x

    def suspect_unbounded(self, facts: Iterable[Fact]) -> None:
        """For constants, and the results of a node that no rule covers."""
        floats = (x for x in facts if isinstance(x, Tensor) and x.is_float and 0 not in x.shape)
        self.suspects.update(x.name for x in floats if not x.span)

    def program(
        self, inputs: Mapping[str, Fact], outputs: Mapping[str, Fact], facts: Mapping[str, Fact]
    ) -> Program:
        steps, needed = live(self.steps, (fact.name for fact in outputs.values()))
        return Program(
            inputs,
            outputs,
            facts,
            steps,
            tuple(self.steps),
            [formula for formula in self._size_tensors.values() if formula.name in needed],
            [literal for literal in self._literals if literal.name in needed],
            frozenset(needed),
            {name: only for name, only in self.trusted.items() if name in needed},
            self.decided,
            self.unreliable,
            self._drops_checks(outputs),
        )

    def _drops_checks(self, outputs: Mapping[str, Fact]) -> bool:
        """Whether a node with no rule never runs, and so cannot reject a request.

        That includes one whose shape alone is read, since onnxruntime folds it away.
        """
        if not self.unchecked:
            return False
        reading = [step for step in self.steps if Trait.MEASURES not in step.traits]
        _, read = live(reading, (fact.name for fact in outputs.values()))
        return any(read.isdisjoint(filter(None, step.outputs)) for step in self.unchecked)

    def _formula(
        self,
        dtype: DType,
        shape: tuple[Size, ...],
        elements: tuple[Scalar, ...],
        along: Scalar | None,
        shown: frozenset[str],
    ) -> str:
        if self.compute and any(map(is_measured, elements if along is None else [along])):
            return self.compute(dtype, shape, elements, along)
        spelled = tuple(repr(e) if isinstance(e, float) else e for e in elements)  # -0.0 == 0.0
        key = (dtype, shape, spelled, along, shown)
        if key not in self._size_tensors:
            sized = along is not None or any(isinstance(e, Expr) for e in elements)
            name = self.name("sizes" if sized else "constant")
            self._size_tensors[key] = SizeTensor(name, dtype, shape, elements, along, shown)
        return self._size_tensors[key].name


def stored(proto: TensorProto, read: Callable[[], NDArray[Any]]) -> Tensor:
    """The facts of an initializer."""
    dtype = np.dtype(helper.tensor_dtype_to_np_dtype(proto.data_type))
    tensor = Tensor(proto.name, dtype, axes_of(proto.dims))
    count = int(np.prod(proto.dims))
    if count > _MOST_READ_ELEMENTS or not is_native(dtype):
        return tensor.but(span=FINITE if is_float(dtype) else None)
    array = read()
    value = array.astype(object) if count <= MOST_KNOWN_ELEMENTS else None
    return tensor.but(span=span_of(array), value=value)
