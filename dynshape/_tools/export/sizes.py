"""Sizes as ONNX nodes, for a model that must work them out by itself."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from dynshape._compile.ir.arithmetic import whole
from dynshape._sizes import Atom, Call, Expr, Kind, Scalar, Variable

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


class SizeGraph:
    """Each value is a vector of int64 or double, with one element unless it runs along an axis."""

    def __init__(
        self, graph: GraphProto, taken: Collection[str], bucket: Mapping[str, int]
    ) -> None:
        self.graph = graph
        self.real: dict[str, str] = {}  # The value that holds each dim's real size.
        self._bucket = bucket
        self._taken = taken
        self._numbers = itertools.count()
        self._done: dict[tuple[Atom, int | None], str] = {}

    def name(self, base: str) -> str:
        while (name := f"dynshape/{base}_{next(self._numbers)}") in self._taken:
            pass
        return name

    def node(
        self, op: str, *inputs: str, label: str = "", output: str = "", **attributes: Any
    ) -> str:
        name = self.name(label or op)
        self.graph.node.append(helper.make_node(op, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        name = self.name("constant")
        self.graph.initializer.append(numpy_helper.from_array(np.array(values, dtype), name))
        return name

    def cast(self, value: str, kind: int) -> str:
        return self.node("Cast", value, to=kind)

    def vector(self, sizes: Sequence[Scalar], floats: bool = False) -> str:
        parts = [self.double(size) if floats else self.integer(size) for size in sizes]
        return parts[0] if len(parts) == 1 else self.node("Concat", *parts, axis=0)

    def integer(self, size: Scalar, length: int | None = None) -> str:
        """`length` is that of the axis whose positions `size` uses."""
        if not isinstance(size, Expr):
            return self.constant([size])
        terms = []
        for monomial, factor in size.terms:
            factors = [self._atom(atom, length) for atom in monomial]
            factors += [self.constant([factor])] if factor != 1 or not factors else []
            terms.append(reduce(lambda a, b: self.node("Mul", a, b), factors))
        return reduce(lambda a, b: self.node("Add", a, b), terms)

    def double(self, size: Scalar, length: int | None = None) -> str:
        if not isinstance(size, Expr):
            return self.constant([size], np.float64)
        value = self.integer(size, length)  # A float is one atom, and so is left alone.
        return self.cast(value, TensorProto.DOUBLE) if whole(size) == size else value

    def _atom(self, atom: Atom, length: int | None) -> str:
        along = any(variable.kind is Kind.POSITION for variable in atom.variables)
        if (key := (atom, length if along else None)) not in self._done:
            if isinstance(atom, Call):
                self._done[key] = self._call(atom.function, atom.args, length)
            elif along:
                self._done[key] = self.constant(np.arange(length or 0))
            else:
                assert isinstance(atom, Variable)
                real = atom.kind is Kind.REAL
                self._done[key] = (
                    self.real[atom.name] if real else self.integer(self._bucket[atom.name])
                )
        return self._done[key]

    def _call(self, function: str, args: Sequence[Scalar], length: int | None) -> str:
        node, cast = self.node, self.cast
        if function in ("reserved", "counted"):
            return self.integer(args[0], length)
        if function == "signed":
            return self.double(args[1], length)
        if function in ("floordiv", "min", "max", "is_natural", "is_zero"):
            return self._on_integers(function, *(self.integer(arg, length) for arg in args))
        a, *rest = (self.double(arg, length) for arg in args)
        match function:
            case "single":
                return cast(cast(a, TensorProto.FLOAT), TensorProto.DOUBLE)
            case "truncate":
                return cast(a, TensorProto.INT64)
            case "floor":
                towards_zero = cast(a, TensorProto.INT64)
                above = node("Less", a, cast(towards_zero, TensorProto.DOUBLE))
                return node("Sub", towards_zero, cast(above, TensorProto.INT64))
            case "round_down":  # Floor has no kernel for doubles in every onnxruntime.
                nearest = node("Round", a)
                return node("Sub", nearest, cast(node("Less", a, nearest), TensorProto.DOUBLE))
            case "less":
                return cast(node("Less", a, *rest), TensorProto.INT64)
            case "choose":
                return node("Where", cast(a, TensorProto.BOOL), *rest)
        return node(_ON_FLOATS[function], a, *rest)

    def _on_integers(self, function: str, a: str, b: str = "") -> str:
        node, cast = self.node, self.cast
        match function:
            case "is_natural":
                return cast(node("Less", self.integer(-1), a), TensorProto.INT64)
            case "is_zero":
                return cast(node("Equal", a, self.integer(0)), TensorProto.INT64)
            case "min":  # Min and Max take integers only from opset 12 on.
                return node("Where", node("Less", a, b), a, b)
            case "max":
                return node("Where", node("Less", a, b), b, a)
        divisor = node("Add", b, self._on_integers("is_zero", b))
        return node("Div", node("Sub", a, node("Mod", a, divisor)), divisor)
