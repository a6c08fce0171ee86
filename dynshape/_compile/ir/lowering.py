"""Sizes as ONNX nodes, for a graph that must work them out by itself.

Two kinds of graph do: a static one, for sizes that its data decides, and the wrapper of an
export, for all of them. Each says how to emit a node, and where the values of variables come from.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial, reduce
from typing import Generic, TypeVar

from dynshape._compile.ir.arithmetic import whole
from dynshape._compile.ir.facts import BOOL, FLOAT32, FLOAT64, INT64, DType
from dynshape._sizes import Atom, Call, Expr, Scalar, Size, of, polynomial, product

Value = TypeVar("Value")

_ON_FLOATS = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "sqrt": "Sqrt",
    "least": "Min",
    "most": "Max",
    "round": "Round",
}


class Lowering(ABC, Generic[Value]):
    """Each value is a vector of int64 or double, with one element unless it has positions."""

    @abstractmethod
    def op(self, op: str, *inputs: Value) -> Value:
        """Emit an elementwise node."""

    @abstractmethod
    def cast(self, value: Value, dtype: DType) -> Value: ...

    @abstractmethod
    def is_given(self, size: Scalar) -> bool:
        """Whether the graph gets this size with no arithmetic of its own. Any number is given."""

    @abstractmethod
    def given(self, size: Scalar, dtype: DType) -> Value: ...

    @abstractmethod
    def atom(self, atom: Atom) -> Value:
        """A variable that is not given, or the result of `call`, which is emitted only once."""

    def integer(self, size: Scalar) -> Value:
        if self.is_given(size):
            return self.given(size, INT64)
        assert isinstance(size, Expr)
        terms: list[Value] = []
        rest: Size = size
        for monomial, coefficient in size.terms:
            if computed := [atom for atom in monomial if not self.is_given(of(atom))]:
                rest -= polynomial({monomial: coefficient})
                scale = product([coefficient, *(of(a) for a in monomial if a not in computed)])
                factors = [*map(self.atom, computed)]
                factors += [self.given(scale, INT64)] if scale != 1 else []
                terms.append(reduce(partial(self.op, "Mul"), factors))
        terms += [self.given(rest, INT64)] if rest != 0 else []
        return reduce(partial(self.op, "Add"), terms)

    def double(self, size: Scalar) -> Value:
        if self.is_given(size):
            return self.given(size, FLOAT64)
        value = self.integer(size)  # A fraction is one atom, which is a double already.
        return self.cast(value, FLOAT64) if whole(size) == size else value

    def call(self, call: Call) -> Value:
        op, args = self.op, call.args
        match call.function:
            case "reserved" | "counted":
                return self.integer(args[0])
            case "is_natural":
                return self.cast(op("Less", self.integer(-1), self.integer(args[0])), INT64)
            case "is_zero":
                return self._is_zero(self.integer(args[0]))
            case "min" | "max":  # Min and Max take integers only from opset 12 on.
                a, b = map(self.integer, args)
                return op(
                    "Where", op("Less", a, b), *((a, b) if call.function == "min" else (b, a))
                )
            case "floordiv":
                return self.floor_divide(*map(self.integer, args))
            case "signed":
                return self.double(args[1])
        return self._on_doubles(call.function, [*map(self.double, args)])

    def floor_divide(self, a: Value, b: Value) -> Value:
        """Div rounds towards zero, and fails for a divisor of 0."""
        divisor = self.op("Add", b, self._is_zero(b))
        return self.op("Div", self.op("Sub", a, self.op("Mod", a, divisor)), divisor)

    def _is_zero(self, a: Value) -> Value:
        return self.cast(self.op("Equal", a, self.integer(0)), INT64)

    def _on_doubles(self, function: str, args: Sequence[Value]) -> Value:
        op, cast, (a, *rest) = self.op, self.cast, args
        match function:
            case "single":
                return cast(cast(a, FLOAT32), FLOAT64)
            case "truncate":
                return cast(a, INT64)
            case "floor":
                towards_zero = cast(a, INT64)
                above = op("Less", a, cast(towards_zero, FLOAT64))
                return op("Sub", towards_zero, cast(above, INT64))
            case "round_down":  # Floor has no kernel for doubles in every onnxruntime.
                nearest = op("Round", a)
                return op("Sub", nearest, cast(op("Less", a, nearest), FLOAT64))
            case "less":
                return cast(op("Less", a, *rest), INT64)
            case "choose":
                return op("Where", cast(a, BOOL), *rest)
        return op(_ON_FLOATS[function], *args)
