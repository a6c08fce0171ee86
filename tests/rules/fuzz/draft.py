"""A random graph in the making. onnxruntime runs each new node, and so vouches for it."""

import random
import re
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto, helper

from tests.rules.cases import Case, random_array
from tests.rules.harness import REJECTIONS, plain

_OPSETS = [9, 10, 11, 11, 12, 13, 13, 14, 16, 17, 18, 18, 19, 20, 21, 22, 23, 24, 25, 26]
_DTYPES = ["float32"] * 14 + ["int64", "int32", "float16", "float64", "uint8", "int8", "bool"]
_MOST_ELEMENTS = 4000


class Misfit(Exception):
    """A move does not apply to the graph so far."""


@dataclass(frozen=True)
class Value:
    """`rough` values depend on the order of a sum, so nothing may round or compare them."""

    name: str
    sample: np.ndarray
    rough: bool = False

    def __str__(self):
        return self.name

    @property
    def shape(self):
        return self.sample.shape

    @property
    def rank(self):
        return self.sample.ndim

    @property
    def dtype(self):
        return self.sample.dtype

    @property
    def type(self):
        return type_name(self.dtype)


def type_name(dtype):
    return TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()


def listed(values):
    return f"[{','.join(map(str, values))}]"


def _on_a_grid(rng, shape, sizes):
    """Eighths add and multiply exactly, and tie often."""
    return rng.integers(-16, 17, shape) / 8


class Draft(random.Random):
    """`sizes` is one request that the graph accepts."""

    def __init__(self, seed):
        super().__init__(seed)
        self.opset = self.choice(_OPSETS)
        self.sizes = dict(
            zip("nmk", self.sample([4, 5, 6, 7, 8], self.randint(1, 3)), strict=False)
        )
        self.values, self.inputs, self.nodes, self.ranges = [], [], [], {}
        self._arrays = np.random.default_rng(seed)

    def case(self):
        """A node whose values go unused is dropped, so those that check indices are outputs."""
        case = Case(", ".join(self.inputs), "; ".join(self.nodes), self.opset, values=self.ranges)
        graph = case.model.graph
        kept = [n.output[0] for n in graph.node if n.op_type.startswith(("Gather", "Scatter"))]
        outputs = dict.fromkeys([*(output.name for output in graph.output), *kept])
        return replace(case, outputs=",".join(outputs))

    def attempt(self, move):
        """Make a move, or leave the graph as it was."""
        lengths = [(each, len(each)) for each in (self.values, self.inputs, self.nodes)]
        sizes = dict(self.sizes)
        try:
            move(self)
        except Misfit:
            self.sizes = sizes
            for each, length in lengths:
                del each[length:]

    def maybe(self, chance=0.5):
        return self.random() < chance

    def axis(self, x):
        if not x.rank:
            raise Misfit
        return self.randrange(-x.rank if self.opset > 10 else 0, x.rank)

    def axes(self, x):
        chosen = self.sample(range(x.rank), self.randint(min(1, x.rank), x.rank))
        return [axis - x.rank * (self.opset > 10 and self.maybe(0.3)) for axis in chosen]

    def input(self, shape=None, dtype=None, span=None):
        """A new input. An axis as long as a dim is that dim, or now and then one of its own."""
        if shape is None:
            lengths = [*self.sizes.values()] * 2 + [1, 2, 3]
            shape = [self.choice(lengths) for _ in range(self.choice([1, 2, 2, 3, 3, 4]))]
        name, dtype = f"x{len(self.inputs)}", np.dtype(dtype or self.choice(_DTYPES))
        names, dims = {size: dim for dim, size in reversed(self.sizes.items()) if size > 3}, []
        for axis, size in enumerate(shape):
            own = size > 3 and (size not in names or names[size] in dims)
            dims.append(f"{name}_{axis}" if own or self.maybe(0.02) else names.get(size, size))
        self.sizes |= {d: size for d, size in zip(dims, shape, strict=True) if isinstance(d, str)}
        self.inputs.append(f"{type_name(dtype)}{listed(dims) if dims else ''} {name}")
        if dtype.kind == "f" and not span:
            self.ranges[name] = _on_a_grid
            sample = np.asarray(_on_a_grid(self._arrays, shape, {}), dtype)
        else:
            self.ranges[name] = span
            sample = random_array(self._arrays, shape, dtype, span)
        self.values.append(Value(name, sample))
        return self.values[-1]

    def pick(self, kinds="fiub", rank=range(6), smooth=False, where=lambda x: True):
        """A recent value if there is one that fits. `smooth` excludes rough ones."""
        fitting = [
            x
            for x in self.values
            if x.dtype.kind in kinds and x.rank in rank and not (smooth and x.rough) and where(x)
        ]
        if not fitting:
            raise Misfit
        weights = [(i + 1) ** 2 * (1 if x.sample.size > 4 else 0.1) for i, x in enumerate(fitting)]
        return self.choices(fitting, weights)[0]

    def partner(self, x, shape=None, smooth=False):
        """A value of the type of `x` that has this shape, or else broadcasts with `x`."""

        def fits(y):
            pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
            broadcasts = all(a == b or 1 in (a, b) for a, b in pairs)
            return y.dtype == x.dtype and (broadcasts if shape is None else y.shape == tuple(shape))

        if self.maybe(0.6) and any(fits(y) and not (smooth and y.rough) for y in self.values):
            return self.pick(where=fits, smooth=smooth)
        if shape is None:
            shape = [self.choice([1, size, size]) for size in x.shape[self.randint(0, x.rank) :]]
        if max(shape, default=0) <= 3 and self.maybe():
            return f"{x.type}{listed(shape)}"
        return self.input(shape, x.dtype)

    def add(self, op, *inputs, outputs=1, rough=False, **attributes):
        """A node. Inputs are values, or constants as `Case` spells them. None is left out."""
        values = {x.name: x for x in inputs if isinstance(x, Value)}
        names = [f"t{len(self.values) + index}" for index in range(outputs)]
        given = ", ".join(f"{k}={_spelled(v)}" for k, v in attributes.items() if v is not None)
        arguments = ", ".join('""' if x is None else _spelled(x, quote=False) for x in inputs)
        arguments = re.sub(r'(, "")+$', "", arguments)
        text = f"{', '.join(names)} = {op}{f'<{given}>' if given else ''}({arguments})"
        declared = (f"{x.type}{listed(x.shape) if x.rank else ''} {x}" for x in values.values())
        try:
            run = plain(Case(", ".join(declared), text, self.opset).model, optimized=False)
        except REJECTIONS:
            raise Misfit from None
        results = run({name: x.sample for name, x in values.items()})
        if not results or not all(map(_is_tame, results.values())):
            raise Misfit
        rough = rough or any(x.rough for x in values.values())
        made = [
            Value(name, y, y.dtype.kind == "f" and (rough or y.dtype == np.float16))
            for name, y in results.items()
        ]
        self.nodes.append(text)
        self.values += made
        return made[0] if outputs == 1 else made

    def with_axes(self, op, x, axes, since, **attributes):
        """For operators whose `axes` became an input at some opset."""
        if self.opset >= since:
            return self.add(op, x, axes or None, **attributes)
        return self.add(op, x, axes=axes or None, **attributes)


def _is_tame(array):
    if array.size > _MOST_ELEMENTS or array.ndim > 5 or array.dtype.kind not in "fiub":
        return False
    return (
        not array.size or np.abs(np.nan_to_num(array.astype(float), posinf=0, neginf=0)).max() < 3e3
    )


def _spelled(value, quote=True):
    if isinstance(value, list):
        return listed(value)
    return f'"{value}"' if quote and isinstance(value, str) else str(value)
