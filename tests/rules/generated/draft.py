"""A graph in the making. Its sizes are expressions over a few dims, so it takes many requests."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from onnx import AttributeProto, TensorProto, helper, numpy_helper
from onnx.printer import to_text

from dynshape._compile.ir.registry import NEWEST
from dynshape._sizes import Call, Expr, Point, all_dims, atom_of, dim, of, terms
from tests.rules.cases import random_array
from tests.rules.generated import catalogue
from tests.rules.generated.choices import Choices

DIMS = "nmk"
_CALLS = {"floordiv": "Div", "min": "Min", "max": "Max"}
_OPTIONAL = 1


class Misfit(Exception):
    """These choices make no valid node."""


@dataclass(frozen=True)
class Value:
    name: str
    dtype: np.dtype
    shape: tuple

    @property
    def rank(self):
        return len(self.shape)

    def but(self, **changes):
        return replace(self, **changes)


class Draft(Choices):
    """`op`, `version` and `dtype` describe the node to add: `dtype` is that of its first input."""

    def __init__(self, draw, opsets):
        super().__init__(draw)
        self.opsets, self.opset = opsets, opsets[""]
        self.nodes, self.constants, self.inputs, self.values = [], [], {}, []
        self.dims = {}  # The name of the input dim that has each size.
        self.types = {}  # Of the results whose type onnxruntime cannot infer.
        self.may_answer_refusals = False  # A repair may lack a limit that only the kernel has.
        self.returned = set()  # Results that are outputs although a node reads them.
        self.overrides = False  # Whether its scales are inputs too, which a request may replace.
        self.step = 0  # The largest step of its quantisers.
        self.bucket = {name: self.integer(2, 8) for name in DIMS}
        self._count = 0

    def generate(self, domain, op):
        self.domain, self.op = domain, op
        self.version = self._schema(domain, op).since_version
        self.dtype = self.dtype_of(0)
        self.choice(*catalogue.GENERATORS[domain, op])(self)

    def dtype_of(self, index):
        """A type for an input of the node."""
        allowed = self.allowed_dtypes(index)
        return (
            np.dtype("f") if np.float32 in allowed and not self.chance() else self.choice(*allowed)
        )

    def allowed_dtypes(self, index):
        return catalogue.dtypes(self.domain, self.op, self.opsets[self.domain], index)

    def require(self, condition):
        if not condition:
            raise Misfit

    # Sizes and axes.

    def dim(self):
        """A size that runs from 0 to its bucket."""
        return dim(self.choice(*DIMS[: len(all_dims(self.dims)) + 2]))

    def size(self):
        """Mostly a dim, else a number, and now and then two dims merged into one axis."""
        if self.chance(0.04):
            return self.dim() * self.dim()
        return self.dim() if self.chance(0.6) else self.choice(*[1, 2, 3] * 8, 0)

    def axis(self, x):
        self.require(x.rank)
        return self.integer(0, x.rank - 1) - x.rank * self.chance(0.4)

    def axes(self, x, repeats=True):
        """Some axes in any order, some of them negative, and now and then one named twice."""
        axes = self.sample(range(x.rank), self.integer(min(x.rank, 1), x.rank))
        axes += axes[:1] * (repeats and self.chance(0.15))
        return [axis - x.rank * self.chance(0.3) for axis in axes]

    def broadcasting(self, shape):
        """A shape that broadcasts to `shape`."""
        kept = shape[self.integer(0, len(shape)) if self.chance(0.4) else 0 :]
        return [1 if self.chance(0.25) else size for size in kept]

    # Tensors.

    def tensor(self, shape=None, dtype=None, *, rank=(0, 4), within=None, values=None):
        """An input, or something computed from one. A size of None, or no shape, is drawn.

        within   (low, high), both included. They may be sizes
        values   a function of (rng, shape, at) that gives the array; `at(size)` is a number
        """
        dtype = np.dtype(dtype or self.dtype)
        if shape is None:
            shape = [None] * max(self.integer(*rank), self.integer(*rank))
        shape = [self.size() if size is None else size for size in shape]
        if within or values:
            return self._input(shape, dtype, values or _between(*within, dtype))
        x = self._merged(shape, dtype) or self._input(shape, dtype, None)
        return self._bounded(x) if dtype.kind == "f" and self.chance(0.4) else x

    def weights(self, shape, dtype=None, within=None):
        """A random constant, or an input if its shape is not fixed."""
        dtype = np.dtype(dtype or self.dtype)
        if all_dims([*shape, *(within or ())]):
            return self.tensor(shape, dtype, within=within)
        rng = np.random.default_rng(self.integer(0, 255))
        return self.constant(_between(*within or (None, None), dtype)(rng, shape, int), dtype)

    def constant(self, values, dtype=None):
        """Numbers, or sizes, which the graph then reads from the shapes of its inputs."""
        if not isinstance(values, np.ndarray) and all_dims(np.array(values, object).flat):
            return self._sizes(values, np.dtype(dtype or np.int64))
        array = np.asarray(values, dtype)
        if dtype is None and array is not values and array.dtype == float:
            array = array.astype(np.float32 if array.size else np.int64)
        self.constants.append(numpy_helper.from_array(array, self._name("c")))
        return Value(self.constants[-1].name, array.dtype, array.shape)

    # Nodes.

    def node(self, /, *inputs, outputs=None, **named):
        """The node under test. Returns a value for each output, typed like the first input.

        A keyword is an attribute or an input, as this version has it, or else is dropped. The other
        inputs fill the remaining places. Numbers and sizes become constants, and None is left out.
        Floats and flags that no keyword names are drawn. `outputs` is a count, or a name for each:
        "" leaves one out, and "_" is for a type that numpy lacks.
        """
        schema = catalogue.schema(self.domain, self.op, self.opsets[self.domain])
        for name, formal in sorted(schema.attributes.items()):
            if name not in named:
                named[name] = self._attribute(name, formal)
        if outputs is None:
            optional = sum(int(each.option) == _OPTIONAL for each in schema.outputs[1:])
            outputs = len(schema.outputs) - optional + self.integer(0, optional)
        return self._add(self.domain, self.op, inputs, named, outputs)

    def add(self, op, /, *inputs, domain="", outputs=1, **named):
        """Another node, as for `node`. Correct the type or the shape of its result with `but`."""
        results = self._add(domain, op, inputs, named, outputs)
        return results[0] if len(results) == 1 else results

    def graph(self, function, *likes):
        """A subgraph, whose inputs are like these values. `function` of them gives its outputs."""
        outer, values, self.nodes = self.nodes, len(self.values), []
        arguments = [like.but(name=self._name("a")) for like in likes]
        try:
            results = [self.add("Identity", y) for y in function(*arguments)]
            outputs = [helper.make_empty_tensor_value_info(y.name) for y in results]
            inputs = [_declared(x, lambda size: None) for x in arguments]
            return helper.make_graph(self.nodes, self._name("g"), inputs, outputs)
        finally:
            self.nodes = outer
            del self.values[values:]

    def declare(self, y):
        """Write down the type of a result."""
        kind = helper.np_dtype_to_tensor_dtype(y.dtype)
        self.types[y.name] = helper.make_tensor_value_info(y.name, kind, None)

    # The result.

    def model(self, outputs, nodes=None):
        inputs = [_declared(x, self.dims.get) for x in self.inputs]
        inputs += [
            helper.make_tensor_value_info(tensor.name, tensor.data_type, [])
            for tensor in self.constants
            if self.overrides and not tensor.dims and tensor.data_type == TensorProto.FLOAT
        ]
        results = [self.types.get(n) or helper.make_empty_tensor_value_info(n) for n in outputs]
        graph = helper.make_graph(nodes or self.nodes, "drawn", inputs, results, self.constants)
        imports = [helper.make_opsetid(*opset) for opset in self.opsets.items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def __str__(self):
        return f"{self.opsets} {to_text(self.model([]).graph)}"

    def feeds(self, sizes, rng, inputs=None):
        """A request for these sizes of the dims."""
        at = Point(sizes)
        return {
            x.name: np.asarray(draw(rng, [max(at(size), 0) for size in x.shape], at)).astype(
                x.dtype
            )
            for x, draw in self.inputs.items()
            if inputs is None or x in inputs
        }

    def _name(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _input(self, shape, dtype, draw):
        self.require(all_dims(shape) <= set(DIMS))
        for size in shape:
            if isinstance(size, Expr):
                plain = getattr(atom_of(size), "name", None)
                self.dims.setdefault(size, plain or f"d{len(self.dims)}")
        x = Value(self._name("x"), dtype, tuple(shape))
        self.inputs[x] = draw or _between(None, None, dtype)
        return x

    def _merged(self, shape, dtype):
        """A product of dims mostly comes from a Reshape, which leaves padding inside the axis."""
        factors = [[*map(of, terms(size)[0][0])] if _is_product(size) else [size] for size in shape]
        split = [factor for each in factors for factor in each]
        if len(split) == len(shape) or self.chance(0.2):
            return None
        return self.add("Reshape", self._input(split, dtype, None), shape).but(shape=tuple(shape))

    def _bounded(self, x):
        """Rules branch on what they know of their inputs' values and padding."""
        kind = self.choice("Relu", "Sigmoid", "Sign" if self.opset > 8 else "Abs", None)
        kind = "Greater" if self.chance(0.4) else kind
        if kind == "Greater":  # Its result is bounded whatever the padding of its input holds.
            flags = self.add(kind, x, self.constant(0, x.dtype))
            y = self.add("Cast", flags, to=helper.np_dtype_to_tensor_dtype(x.dtype))
        else:
            y = self.add(kind, x) if kind else x
        if not kind or self.chance(0.6):
            y = self.add("Add", y, self.constant(self.choice(0.5, 2), x.dtype))
        return self.add("Neg", y) if self.chance(0.25) else y

    def _sizes(self, sizes, dtype):
        parts = [self._size(size) for size in np.array(sizes, object).flat]
        y = self.add("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
        if len(shape := np.shape(sizes)) != 1:
            y = self.add("Reshape", y, list(shape)) if shape else self.add("Squeeze", y, axes=[0])
        if dtype != np.int64:
            y = self.add("Cast", y, to=helper.np_dtype_to_tensor_dtype(dtype))
        return y.but(dtype=dtype, shape=shape)

    def _size(self, size):
        if not isinstance(size, Expr):
            return self.constant([size])
        for x in (*self.values, *self.inputs):
            if size in x.shape:
                y = self.add("Gather", self.add("Shape", x), [x.shape.index(size)])
                return y.but(dtype=np.dtype(np.int64), shape=(1,))
        if isinstance(atom := atom_of(size), Call):
            self.require(atom.function in _CALLS)
            return self.add(_CALLS[atom.function], *map(self._size, atom.args))
        if atom:
            self._input([size], np.dtype("f"), None)
            return self._size(size)

        def joined(op, parts):
            return reduce(lambda a, b: self.add(op, a, b), parts)

        products = ([*map(of, atoms), *[c] * (c != 1 or not atoms)] for atoms, c in terms(size))
        return joined("Add", [joined("Mul", map(self._size, each)) for each in products])

    def _attribute(self, name, formal):
        if int(formal.type) == AttributeProto.FLOAT:
            return self.maybe(self.choice(0.5, 0.25, 1.5), 1 if formal.required else 0.5)
        is_flag = (
            int(formal.type) == AttributeProto.INT and not formal.required and "axis" not in name
        )
        assert is_flag, f"the generator of {self.op} must draw {name!r}"
        return self.choice(None, 0, 1)

    def _schema(self, domain, op):
        if domain not in self.opsets:
            self.opsets[domain] = self.integer(1, NEWEST[domain])
        self.require(schema := catalogue.schema(domain, op, self.opsets[domain]))
        return schema

    def _add(self, domain, op, inputs, named, outputs):
        schema = self._schema(domain, op)
        formals, slots = schema.attributes, list(inputs)
        for index, formal in enumerate(schema.inputs):
            if (name := formal.name.lower()) in named and name not in formals:
                slots += [None] * (index - len(slots))
                slots.insert(index, named[name])
        slots = [x if x is None or isinstance(x, Value) else self.constant(x) for x in slots]
        while slots and slots[-1] is None:
            slots.pop()
        self.require(len(slots) <= schema.max_input)
        prefixes = ["t"] * outputs if isinstance(outputs, int) else outputs
        names = [prefix and self._name(prefix) for prefix in prefixes]
        node = helper.make_node(op, [x.name if x else "" for x in slots], names, domain=domain)
        for name, value in named.items():
            if name in formals and value is not None:
                self.require(not isinstance(value, Value | Expr))
                self.require(not isinstance(value, list | tuple) or not all_dims(value))
                kind = int(formals[name].type)
                value = float(value) if kind == AttributeProto.FLOAT else value
                node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
        self.nodes.append(node)
        like = next(filter(None, slots), Value("", np.dtype("f"), ()))
        return [like.but(name=name) for name in names]


def _is_product(size):
    return len(terms(size)) == 1 and len(terms(size)[0][0]) > 1 and terms(size)[0][1] == 1


def _between(low, high, dtype):
    """Floats are eighths, which add and multiply exactly, and tie often."""

    def draw(rng, shape, at):
        ends = [at(end) if isinstance(end, Expr) else end for end in (low, high)]
        if dtype.kind != "f":
            return random_array(rng, shape, dtype, low is not None and (ends[0], max(ends)))
        first, last = (-16, 16) if low is None else (np.ceil(8 * ends[0]), np.floor(8 * ends[1]))
        if first > last:
            return rng.uniform(min(ends), max(ends), shape)
        return rng.integers(first, last + 1, shape) / 8

    return draw


def _declared(x, name_of):
    shape = [name_of(size) if isinstance(size, Expr) else int(size) for size in x.shape]
    return helper.make_tensor_value_info(x.name, helper.np_dtype_to_tensor_dtype(x.dtype), shape)
