"""Nodes that compute sizes from a request, and that fail it if it breaks a test."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import GraphProto, TensorProto, ValueInfoProto, helper, numpy_helper

from dynshape._compile.ir.arithmetic import whole
from dynshape._compile.ir.facts import FLOAT64, INT64, DType
from dynshape._compile.ir.lowering import Lowering
from dynshape._sizes import (
    Atom,
    Call,
    Expr,
    Kind,
    Point,
    Scalar,
    Size,
    Variable,
    at_bucket,
    dim,
    has_positions,
    minimum,
    of,
)

_LARGEST_TABLE, _LARGE_FACTOR = 2**18, 2**20


class SizeNodes(Lowering[str]):
    """Adds nodes to `graph` that compute sizes from the real sizes of the dims and a bucket.

    It `distrusts` a provider that might take these nodes, and compute them in fewer bits.
    """

    def __init__(
        self,
        graph: GraphProto,
        taken: Collection[str],
        bucket: Mapping[str, int],
        distrusts: bool = False,
    ) -> None:
        self.graph, self.bucket = graph, bucket
        self.real: dict[str, str] = {}  # The value that holds each dim's real size.
        self._taken, self._distrusts = taken, distrusts
        self._unknown_one = ""
        self._constants: dict[bytes, str] = {}
        self._numbers = itertools.count()
        self._length = 0  # Of the axis whose positions the present formula uses.
        self._done: dict[tuple[Atom, int], str] = {}

    def name(self, base: str) -> str:
        while (name := f"dynshape/{base}_{next(self._numbers)}") in self._taken:
            pass
        return name

    def op(self, op: str, *inputs: str, label: str = "", output: str = "", **others: Any) -> str:
        name = self.name(label or op)
        self.graph.node.append(helper.make_node(op, inputs, [output or name], name, **others))
        return output or name

    def constant(self, values: Any, dtype: Any = np.int64) -> str:
        tensor = numpy_helper.from_array(np.array(values, dtype))
        if (key := tensor.SerializeToString()) not in self._constants:
            tensor.name = self._constants[key] = self.name("constant")
            self.graph.initializer.append(tensor)
        return self._constants[key]

    def cast(self, value: str, dtype: DType) -> str:
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(dtype))

    def is_given(self, size: Scalar) -> bool:
        return not isinstance(size, Expr)

    def given(self, size: Scalar, dtype: DType) -> str:
        return self.constant([size], dtype)

    def atom(self, atom: Atom) -> str:
        if (key := (atom, self._length * has_positions(of(atom)))) not in self._done:
            if isinstance(atom, Call):
                self._done[key] = self._looked_up(of(atom)) or self.call(atom)
            else:
                assert isinstance(atom, Variable)
                self._done[key] = self._variable(atom)
        return self._done[key]

    def integer(self, size: Scalar) -> str:
        if found := self._looked_up(size):
            return found
        value = super().integer(size)
        if self._distrusts and isinstance(size, Expr) and _has_large_factor(size):
            return self.op("Add", value, self._refuse_32_bits())
        return value

    def refused(self, tests: Mapping[str, Sequence[str]]) -> str:
        """A value that is 0 if all the tests give 1, and otherwise 1.

        A request that breaks a test fails here already, in a SequenceAt that has its label.
        Providers leave sequences to the CPU, and that is needed: OpenVINO and QNN let a Gather out
        of range pass, and on one thread OpenVINO hides the failure of any node. In case one ever
        takes these nodes, the caller must make the request fail again.
        """
        one = checked = all_hold = self.integer(1)
        for label, values in tests.items():
            if values:
                holds = reduce(partial(self.op, "Mul"), values)
                index = self.op("Reshape", self.op("Sub", one, holds), self.constant([]))
                sequence = self.op("SequenceConstruct", checked)
                checked = self.op("SequenceAt", sequence, index, label=label)
                self.graph.value_info.append(value_info(checked, INT64, [1]))
                all_hold = self.op("Mul", all_hold, holds)
        return self.of_length(self.op("Sub", checked, all_hold), 1)

    def _refuse_32_bits(self) -> str:
        """A 0, made by nodes that fail on a provider whose integers cannot hold 2**32."""
        root = self.op("Mul", self._unknown_one, self.given(2**16, INT64))
        again = self.op("Div", self.op("Mul", root, root), root)
        is_wide = self.cast(self.op("Equal", again, root), INT64)
        return self.refused({"a_size_needs_64_bits_which_the_provider_lacks": [is_wide]})

    def _looked_up(self, size: Scalar) -> str | None:
        """A provider may have only 32 bits, so a formula that needs more is read from a table."""
        if not (self._distrusts and isinstance(size, Expr) and _needs_64_bits(size)):
            return None
        names = sorted({each.name for each in size.variables if each.kind is Kind.REAL})
        counts = [self.bucket.get(name, _LARGEST_TABLE) + 1 for name in names]
        length = self._length if has_positions(size) else 1
        if math.prod(counts) * length > _LARGEST_TABLE:
            return None
        grid = [each.ravel() for each in np.indices(counts)]
        if has_positions(size):
            rows = zip(*(each.tolist() for each in grid), strict=True) if names else [()]
            points = (Point(dict(zip(names, row, strict=True)), self.bucket) for row in rows)
            table = np.stack([point.along(size, length) for point in points])
        else:
            values = Point(dict(zip(names, grid, strict=True)), self.bucket).scalar(size)
            table = np.broadcast_to(values, math.prod(counts))[:, None]
        if whole(size) == size and np.abs(table).max() >= 2**31:
            return None
        index: Size = 0
        for name, count in zip(names, counts, strict=True):
            index = index * count + minimum(dim(name), count - 1)
        dtype = INT64 if whole(size) == size else FLOAT64
        row = self.op("Gather", self.constant(table, dtype), self.integer(index))
        return self.part(self.op("Reshape", row, self.constant([length])), 0, length)

    def pair_shared_nodes(self) -> None:
        """Pass each vector that several nodes read through two copies, if some nodes use doubles.

        OpenVINO leaves those to the CPU, and moves a lone node between them to a later part of the
        graph. If that node has other readers, the parts then form a cycle.
        """
        nodes, double = [*self.graph.node], helper.make_attribute("to", TensorProto.DOUBLE)
        if not (self._distrusts and any(double in node.attribute for node in nodes)):
            return
        readers = Counter(name for node in nodes for name in {*node.input})
        self.graph.ClearField("node")
        for node in nodes:
            self.graph.node.append(node)
            if readers[name := node.output[0]] > 1 and node.op_type != "SequenceAt":
                self.graph.node[-1].output[0] = own = self.name("shared")
                self.op("Concat", self.op("Concat", own, axis=0), axis=0, output=name)

    def _variable(self, variable: Variable) -> str:
        if variable.kind is Kind.POSITION:
            return self.part(self.constant(np.arange(self._length)), 0, self._length)
        if variable.kind is Kind.BUCKET:
            return self.given(self.bucket[variable.name], INT64)
        return self.real[variable.name]

    def part(self, vector: str, start: int, end: int) -> str:
        """Some elements of a vector. The first vector that is given must be an input's shape.

        An NPU takes any node whose shapes are static, and may divide integers in half precision.
        To keep these nodes off it, the step is a 1 that is known only at run time, which leaves
        the shape of all that follows unknown.
        """
        bounds = [self.constant([start]), self.constant([end])]
        if self._distrusts:
            if not self._unknown_one:
                size = self.op("Gather", vector, bounds[0])
                self._unknown_one = self.cast(self.op("Less", self.integer(-1), size), INT64)
            bounds += [self.constant([0]), self._unknown_one]
        return self.op("Slice", vector, *bounds)

    def shapeless(self, value: str) -> str:
        """The elements of `value` in an unknown shape. QNN leaves what reads them to the CPU."""
        if not self._unknown_one:
            return value
        return self.op("Reshape", value, self.op("Mul", self._unknown_one, self.integer(-1)))

    def of_length(self, vector: str, length: int) -> str:
        """Undo `part`. OpenVINO must know the length of a vector that gives a tensor its shape."""
        return self.op("Reshape", vector, self.constant([length])) if self._distrusts else vector

    def vector(self, sizes: Sequence[Scalar], floats: bool = False) -> str:
        parts = [*map(self.double if floats else self.integer, sizes)]
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=0)

    def along(self, formula: Scalar, length: int, floats: bool) -> str:
        self._length = length
        value = self.vector([formula], floats)
        return (
            value if has_positions(formula) else self.op("Expand", value, self.constant([length]))
        )

    def allocated(self, shape: Sequence[Size]) -> list[int]:
        return [Point(self.bucket)(at_bucket(size)) for size in shape]


def _has_large_factor(size: Expr) -> bool:
    return any(atoms and abs(factor) >= _LARGE_FACTOR for atoms, factor in size.terms)


def _needs_64_bits(size: Expr) -> bool:
    """Whether a formula has a fraction, or a number whose products may overflow 32 bits."""
    calls = [atom for atoms, _ in size.terms for atom in atoms if isinstance(atom, Call)]
    return _has_large_factor(size) or any(
        whole(of(each)) != of(each)
        or any(isinstance(x, Expr) and _needs_64_bits(x) for x in each.args)
        for each in calls
    )


def value_info(name: str, dtype: DType | None, shape: Sequence[int | str] | None) -> ValueInfoProto:
    assert dtype is not None
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
