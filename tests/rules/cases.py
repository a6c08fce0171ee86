"""A compact way to write a small graph.

    Case("float[n,3] x, int64[m] i", "t = Gather(x, i); y = ReduceSum<keepdims=0>(t, [0])")

The first text declares the inputs and the second lists the nodes, both in ONNX's text syntax, with
`;` between nodes. A lone node needs no `y =`. Results that no node reads are the outputs. Among a
node's arguments, these are constants:

    2   2.0   [0,-1]   [1.0,2.0]    int64 and float
    int8{3}   uint8[2]{1,2}         any type
    float[4,3]   uint8[4,3]         seeded random weights

A result whose type numpy lacks has a name that starts with `_`, so that it is not fetched.
`test_cases.py` runs the list called `CASES` of every module in `families/`.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import onnx
import onnx.parser
from onnx import TensorProto, helper, numpy_helper

from dynshape._model.traverse import all_nodes, subgraphs

_DOMAINS = {"com.microsoft": 1, "ai.onnx.ml": 3}
_BUCKETS = (8, 6, 4)
_ARGUMENTS = re.compile(r"(?:(?<=\w)|(?<=>))\(([^()]*)\)(?!\s*(?:=>|\{))")
_ARGUMENT = re.compile(r"(?:[^,\[{]|\[[^\]]*\]|\{[^}]*\})+")
_TYPED = re.compile(r"(\w+)(?:\[([\d, ]*)\])?(?:\{(.*)\})?")


@dataclass(frozen=True)
class Case:
    """
    static   whether all dims are padded in one static graph; if False, it must fall back or split
    values   by input: (low, high) inclusive, or a function of (rng, shape, sizes) that gives it
    bucket   by dim; the others get 8, 6 and 4, in order
    outputs  names, with commas between them, if they are not just the results that nothing reads
    empty    whether to try sizes of 0, on which a few of onnxruntime's kernels crash
    """

    inputs: str
    nodes: str
    opset: int = 18
    static: bool = True
    values: Mapping[str, tuple[float, float] | Callable] = field(default_factory=dict)
    bucket: Mapping[str, int] = field(default_factory=dict)
    outputs: str = ""
    domains: Mapping[str, int] = field(default_factory=dict)
    empty: bool = True

    def __str__(self):
        return " ".join(f"{self.nodes} | {self.inputs} @{self.opset}".split())

    @cached_property
    def model(self):
        constants = []

        def lifted(match):
            text = match.group().strip()
            if (array := _constant(text, len(constants))) is None:
                return text
            constants.append(numpy_helper.from_array(array, f"constant{len(constants)}"))
            return constants[-1].name

        nodes = self.nodes if re.match(r"[\w\s,\"]+=", self.nodes) else f"y = {self.nodes}"
        nodes = _ARGUMENTS.sub(lambda m: f"({_ARGUMENT.sub(lifted, m[1])})", nodes)
        graph = onnx.parser.parse_graph(f"case ({self.inputs}) => () {{{nodes.replace(';', ' ')}}}")
        graph.initializer.extend(constants)
        names = [name.strip() for name in self.outputs.split(",") if name] or _unread(graph)
        graph.output.extend(map(helper.make_empty_tensor_value_info, names))
        used = {node.domain for node in all_nodes(graph.node)}
        opsets = {"": self.opset} | {d: v for d, v in _DOMAINS.items() if d in used}
        imports = [helper.make_opsetid(*opset) for opset in (opsets | dict(self.domains)).items()]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def buckets(self, dims):
        return {
            name: self.bucket.get(name, _BUCKETS[min(index, len(_BUCKETS) - 1)])
            for index, name in enumerate(dims)
        }

    def feeds(self, sizes, rng):
        feeds = {}
        for value in self.model.graph.input:
            tensor = value.type.tensor_type
            shape = [sizes[d.dim_param] if d.dim_param else d.dim_value for d in tensor.shape.dim]
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            wanted = self.values.get(value.name)
            if callable(wanted):
                feeds[value.name] = np.asarray(wanted(rng, shape, sizes)).astype(dtype)
            else:
                feeds[value.name] = random_array(rng, shape, dtype, wanted)
        return feeds


def index_into(dim, negative=True):
    """For `values`: indices that are in range for an axis of this dim."""

    def draw(rng, shape, sizes):
        size = max(sizes[dim], 1)
        return rng.integers(-size if negative else 0, size, shape)

    return draw


def lengths(dim, least=0):
    """For `values`: lengths that an axis of this dim can hold."""
    return lambda rng, shape, sizes: rng.integers(min(least, sizes[dim]), sizes[dim] + 1, shape)


def random_array(rng, shape, dtype, span=None):
    dtype = np.dtype(dtype)
    if "float" in dtype.name:
        return np.asarray(rng.uniform(*(span or (-2, 2)), shape)).astype(dtype)
    low, high = span or {"b": (0, 1), "u": (0, 7), "O": (0, 7)}.get(dtype.kind, (-4, 4))
    array = np.asarray(rng.integers(low, high + 1, shape))
    return array.astype(str).astype(object) if dtype.kind == "O" else array.astype(dtype)


def _constant(text, seed):
    if re.fullmatch(r"[-\d\[].*", text):
        numbers = np.array(
            _numbers(text.strip("[]")), np.float32 if _has_floats(text) else np.int64
        )
        return numbers if text.startswith("[") else numbers.reshape(())
    if not (match := _TYPED.fullmatch(text)) or match[1] == text:
        return None
    dtype = helper.tensor_dtype_to_np_dtype(TensorProto.DataType.Value(match[1].upper()))
    shape = _numbers(match[2] or "")
    if match[3] is None:
        return random_array(np.random.default_rng(seed), shape, dtype)
    elements = re.findall(r'"(.*?)"', match[3]) if dtype.kind == "O" else _numbers(match[3])
    return np.array(elements, dtype).reshape(shape)


def _has_floats(text):
    return bool(re.search(r"[.e]|inf|nan", text))


def _numbers(text):
    return [(float if _has_floats(each) else int)(each) for each in text.split(",") if each.strip()]


def _unread(graph):
    nodes = list(all_nodes(graph.node))
    read = {name for node in nodes for name in node.input}
    read |= {value.name for node in nodes for body in subgraphs(node) for value in body.output}
    return [name for node in graph.node for name in node.output if name and name not in read]
