"""The one table of what dynshape knows about each operator, and what ONNX says about it.

An operator's entry holds up to three things. Its `rule` repairs padding and states dependence. Its
`merging_rule` lets several requests share it. Its `parts_rule` lets it read a cache in place.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto
from functools import cache
from typing import Any, TypeVar

import numpy as np
import onnx
from onnx.defs import OpSchema, SchemaError

from dynshape._compile.ir.facts import Fact, Tensor
from dynshape._model.traverse import all_nodes

MICROSOFT = "com.microsoft"
MACHINE_LEARNING = "ai.onnx.ml"

# The rules were checked against operators up to these versions. A later one may mean anything.
NEWEST = {"": 28, MACHINE_LEARNING: 5, MICROSOFT: 1}
OLDEST = 7  # onnxruntime runs few of the versions that this opset had replaced, so none is checked.

# onnxruntime has these in the default domain, at opsets where ONNX does not.
_ADDED_BY_ONNXRUNTIME = ("LayerNormalization", "SimplifiedLayerNormalization")
_RANDOM = ("Random", "Bernoulli", "Multinomial")

Function = TypeVar("Function", bound=Callable[..., Any])


class Trait(Flag):
    """What a rule vouches for. Without a trait, the walk assumes the worst."""

    NONE = 0
    POINTWISE = auto()  # Short for `node.pointwise` on all its inputs.
    FACTORED = auto()  # It takes an axis such as batch * sequence as it lies, without compacting.
    EMPTY = auto()  # It is right for a real size of 0.
    BOUNDED_EMPTY = auto()  # It is right for a real size of 0 where the bucket has elements.
    FIXED_EMPTY = auto()  # It is right for an axis whose size is always 0.
    HEAVY = auto()  # The operator is worth a compile of its own when a graph is split.
    RANDOM = auto()
    INFALLIBLE = auto()  # The operator is cheap, and no values make it fail.
    KEEPS_NAN = auto()  # A NaN that it reads has no effect on a float, or makes it NaN.
    SEQUENCES = auto()  # Its inputs may be `Items`.
    MEASURES = auto()  # The operator reads only the shape of its input.
    QUANTIZES = auto()
    DEQUANTIZES = auto()
    TAKES_MASK = auto()  # It reads -inf as a weight of 0.
    ROUNDS_TOGETHER = auto()  # How it rounds one position depends on the values of the others.
    SPARE_ROOM = auto()  # Of a cache that is longer than the context, it returns the rest as zeros.


@dataclass(frozen=True)
class Rule:
    """`function(node, *inputs, **parameters)` returns the facts of the node's outputs.

    A keyword parameter takes the attribute of its name, or else the value of the input of its name,
    so one rule serves the opsets on both sides of such a move.
    """

    domain: str
    op: str
    since: int
    until: int
    function: Callable[..., Any]
    traits: Trait
    keywords: frozenset[str]
    signature: inspect.Signature

    @property
    def family(self) -> str:
        return self.function.__module__.rpartition(".")[2]

    @property
    def takes_any_attribute(self) -> bool:
        return any(p.kind is p.VAR_KEYWORD for p in self.signature.parameters.values())


@dataclass(frozen=True)
class MergingRule:
    """`function(merge, *inputs, **parameters)` returns the values of the step's outputs.

    It gets those attributes, and the values of those inputs, that its keywords name.
    """

    function: Callable[..., Any]
    keywords: frozenset[str]


@dataclass
class _Entry:
    versions: list[Rule] = field(default_factory=list)  # The newest first.
    merging: MergingRule | None = None
    parts: Callable[..., Any] | None = None


_entries: dict[tuple[str, str], _Entry] = {}


def rule(
    *ops: str, since: int = 1, until: int = 0, domain: str = "", traits: Trait = Trait.NONE
) -> Callable[[Function], Function]:
    """Enrol a function as the rule of these operators, from opset `since` on.

    It is checked for their versions up to `until`, or else `NEWEST`. A later one is a leak.
    """
    until = until or NEWEST[domain]

    def enrol(function: Function) -> Function:
        signature, keywords = inspect.signature(function), _keywords(function)
        for op in ops:
            versions = _entries.setdefault((domain, op), _Entry()).versions
            assert all(other.since != since for other in versions), f"{op} has two rules"
            versions.append(Rule(domain, op, since, until, function, traits, keywords, signature))
            versions.sort(key=lambda each: -each.since)
        return function

    return enrol


def merging_rule(*ops: str, domain: str = "") -> Callable[[Function], Function]:
    """Enrol how these operators take several requests at once. It follows their `rule`.

    An operator needs none if it is pointwise along every packed dim and meets no real size.
    """

    def enrol(function: Function) -> Function:
        for op in ops:
            entry = _entries.get((domain, op))
            assert entry, f"the merging rule of {op} belongs after its rule, in the same file"
            assert not entry.merging, f"{op} has two merging rules"
            entry.merging = MergingRule(function, _keywords(function))
        return function

    return enrol


def parts_rule(*ops: str, domain: str = "") -> Callable[[Function], Function]:
    """Enrol what these operators make of a cache that is kept apart from its new rows.

    `function(node, y, *inputs)` runs after the operator's rule has made `y`. It returns the parts
    of `y`, a tensor that takes the place of `y`, or None to leave it as it is.
    """

    def enrol(function: Function) -> Function:
        for op in ops:
            entry = _entries.setdefault((domain, op), _Entry())
            assert not entry.parts, f"{op} has two rules for parts"
            entry.parts = function
        return function

    return enrol


def _keywords(function: Callable[..., Any]) -> frozenset[str]:
    parameters = inspect.signature(function).parameters.values()
    return frozenset(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)


def all_rules() -> Iterator[Rule]:
    for entry in _entries.values():
        yield from entry.versions


@dataclass(frozen=True)
class Operator:
    """An operator as one opset defines it. Contrib and custom operators have no schema."""

    domain: str
    op: str
    opset: int
    schema: OpSchema | None
    rule: Rule | None
    merging: MergingRule | None
    parts: Callable[..., Any] | None
    input_names: tuple[str, ...]
    input_types: tuple[str, ...]
    output_types: tuple[str, ...]
    attributes: frozenset[str]

    @property
    def traits(self) -> Trait:
        return self.rule.traits if self.rule else Trait.NONE

    def accepts(self, dtypes: Sequence[np.dtype[Any] | None]) -> bool:
        """Whether the schema, if there is one, allows inputs of these types."""
        if not self.schema:
            return True
        pairs = zip(self.schema.inputs, dtypes, strict=False)
        fitting = all(dtype is None or _type_name(dtype) in each.types for each, dtype in pairs)
        return fitting and len(dtypes) <= self.schema.max_input


@cache
def _type_name(dtype: np.dtype[Any]) -> str:
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(dtype))
    return f"tensor({name.lower()})"


def _version(op: str, opset: int) -> int | None:
    return onnx.defs.get_schema(op, opset).since_version if onnx.defs.has(op, opset) else None


@cache
def operator(domain: str, op: str, opset: int) -> Operator:
    try:
        schema = onnx.defs.get_schema(op, opset, domain)
    except SchemaError:
        schema = None
    if domain == "" and opset > onnx.defs.onnx_opset_version():
        schema = None  # The installed onnx cannot say whether this opset changed it.
    version = schema.since_version if schema else opset
    contributed = domain == MICROSOFT or op in _ADDED_BY_ONNXRUNTIME
    replaced = not domain and opset < OLDEST and _version(op, OLDEST) != version
    entry = _entries.get((domain, op), _Entry())
    versions = entry.versions if (schema or contributed) and not replaced else []
    latest = next((each for each in versions if each.since <= opset), None)
    return Operator(
        domain,
        op,
        opset,
        schema,
        latest if latest and version <= latest.until else None,
        entry.merging,
        entry.parts,
        tuple(each.name.lower() for each in schema.inputs) if schema else (),
        tuple(each.type_str for each in schema.inputs) if schema else (),
        tuple(each.type_str for each in schema.outputs) if schema else (),
        frozenset(schema.attributes) if schema else frozenset(),
    )


def operator_of(proto: onnx.NodeProto, opsets: Mapping[str, int]) -> Operator:
    domain = "" if proto.domain == "ai.onnx" else proto.domain
    return operator(domain, proto.op_type, opsets.get(domain, 1))


def is_random(proto: onnx.NodeProto, facts: Mapping[str, Fact]) -> bool:
    """Whether a node, or one inside it, may draw random numbers. Few of those have a rule."""

    def draws(node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and any(node.input[2:]):
            trains = facts.get(node.input[2])
            return not isinstance(trains, Tensor) or trains.value is None or any(trains.value.flat)
        return node.op_type.startswith(_RANDOM)

    return any(map(draws, all_nodes([proto])))
