"""Walking a whole model, or a part of it."""

import itertools
import re
from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
from onnx import NodeProto, TypeProto, helper

from dynshape._compile.ir.arithmetic import LARGEST_INT32, wide_magnitude
from dynshape._compile.ir.builder import Builder, stored
from dynshape._compile.ir.calibration import like_its_start
from dynshape._compile.ir.facts import FINITE, Fact, Leak, Opaque, Tensor, axes_of, scalars
from dynshape._compile.ir.inference import reads
from dynshape._compile.ir.measuring import measured, wide_steps
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.program import Program, Step, nested
from dynshape._compile.ir.registry import operator
from dynshape._compile.ir.repairs import compact
from dynshape._compile.passes.folding import ConstantFolder, Evaluate
from dynshape._compile.passes.signature import is_placeholder
from dynshape._compile.passes.stages import Static
from dynshape._compile.passes.state import with_state_in_place
from dynshape._compile.passes.trust import Screening, probe, probe_in_subgraph, to_watch
from dynshape._compile.passes.walk import Walk, origin_of
from dynshape._compile.passes.weights import Weights
from dynshape._compile.rules.halves import mentions_halves
from dynshape._compile.rules.rewrites import rewritten
from dynshape._compile.rules.special_values import may_divide_by_repaired_zero
from dynshape._config.target import ANY_PROVIDER, Target
from dynshape._errors import ConfigError
from dynshape._model import Model
from dynshape._model.traverse import inner_names
from dynshape._plan.case import LeakingNode
from dynshape._plan.signature import Input, Signature
from dynshape._plan.values import Origin, Requirement, blank
from dynshape._sizes import (
    Kind,
    Size,
    Variable,
    at_bucket,
    at_least,
    dim,
    is_padded,
    minimum,
    padded_dims,
    shrinks,
    substitute,
)

_OPSET_FOR_REPAIRS = 17  # For a model that imports no operator of the default domain.
_SLICE_TAKES_STEPS = 10  # An opset.


class Graph:
    """A model prepared for analysis: its rewritten nodes, and the facts of its constants."""

    def __init__(
        self,
        model: Model,
        evaluate: Evaluate = lambda model: None,
        target: Target = ANY_PROVIDER,
    ) -> None:
        self.model = model
        self.target = target
        self.proto = graph = model.proto.graph
        self.outputs = [value.name for value in graph.output]
        self.opsets = {"": _OPSET_FOR_REPAIRS}
        for opset in model.proto.opset_import:
            self.opsets["" if opset.domain == "ai.onnx" else opset.domain] = opset.version
        self.nodes, self.opsets[""] = rewritten(graph, self.opsets, target)
        self.has_new_casts = target.half_kernels is not None and mentions_halves(graph)
        self.folder = ConstantFolder(evaluate, self.opsets)
        self.constants: dict[str, Fact] = {
            tensor.name: stored(tensor, partial(model.array, tensor.name))
            for tensor in graph.initializer
        }
        for sparse in graph.sparse_initializer:
            self.constants[sparse.values.name] = Opaque(sparse.values.name, TypeProto())
        has_signed_zeros = target.portable or not target.is_npu
        if has_signed_zeros and may_divide_by_repaired_zero(self.nodes, self.constants):
            self.target = replace(target, keeps_signed_zeros=True)
        self.reads = [reads(node) for node in self.nodes]
        self.names = {*self.constants, *(value.name for value in graph.input)}
        self.names.update(name for node in self.nodes for name in node.output)
        self.weights = Weights(model, self.constants)
        self._taken = self.names | inner_names(self.nodes)
        for names in (*self.reads, self.outputs):
            if missing := set(names) - self.names:
                raise ConfigError(f"The model is not valid: nothing computes {min(missing)!r}.")

    def builder(
        self, witness: Mapping[str, int] | None = None, trusts_nothing: bool = False
    ) -> Builder:
        return Builder(self.opsets, self._taken, self.target, witness, trusts_nothing)

    def writable(self, state: Mapping[str, str | None]) -> frozenset[str]:
        """The state inputs that one node alone reads, and returns as their output."""
        readers: dict[str, list[NodeProto]] = {}
        for node, names in zip(self.nodes, self.reads, strict=True):
            for name in filter(state.get, names if self.target.writes_in_place else ()):
                readers.setdefault(name, []).append(node)
        alone = {name: nodes[0] for name, nodes in readers.items() if len(nodes) == 1}
        return frozenset(name for name, node in alone.items() if state[name] in node.output)

    @property
    def can_leave_to_cpu(self) -> bool:
        """Whether a static graph can keep steps off the device: see `planning.off_device`."""
        return self.target.static_operators is not None and self.opsets[""] >= _SLICE_TAKES_STEPS

    @cached_property
    def declared(self) -> dict[str, TypeProto]:
        return {value.name: value.type for value in (*self.proto.value_info, *self.proto.output)}


def fed(name: str, like: Tensor | Input, shape: Iterable[Size], zeroed: bool = True) -> Tensor:
    """The facts of a tensor that the session pads and feeds."""
    assert like.dtype is not None
    x = Tensor(name, like.dtype, axes_of(list(shape)))
    x = x.but(span=FINITE if x.is_float else None)
    return x.with_fill(blank(x.dtype), x.padded_axes) if zeroed else x.but(span=None)


def _unpadded(x: Tensor) -> Tensor:
    """The same tensor, with its dims compiled at each size."""
    value = None if x.value is None else np.array(np.frompyfunc(at_bucket, 1, 1)(x.value), object)
    return Tensor(x.name, x.dtype, axes_of([*map(at_bucket, x.shape)]), span=x.span, value=value)


@dataclass
class Survey:
    """One walk over a model, with the facts, leaks and host nodes that it found."""

    graph: Graph
    builder: Builder
    inputs: Mapping[str, Fact]
    offsets: Collection[str] = ()  # Small tensors of integers that rules are to see as sizes.
    leaks: list[LeakingNode] = field(default_factory=list)
    data_dims: Mapping[str, str] = field(default_factory=dict)  # New dims, by `tensor:axis`.
    hosts: set[int] = field(default_factory=set)  # Nodes that a static graph cannot hold.

    def __post_init__(self) -> None:
        self.facts = self.graph.constants | dict(self.inputs)
        self._walk = Walk(self.builder, self.facts)
        self._walk.unread = self.graph.names.difference(*self.graph.reads, self.graph.outputs)
        self.builder.note(x for x in self.inputs.values() if isinstance(x, Tensor))
        self.builder.fed.update(x.name for x in self.inputs.values())
        self.builder.suspect_unbounded(self.graph.constants.values())
        self._measure(self.inputs)
        if self.graph.target.calibrated and not self.builder.caches.state:
            self._extend_masks()

    def visit(self, indices: Iterable[int]) -> int | None:
        """Walk these nodes up to the first that leaks, and return that one."""
        for index in indices:
            if leaking := self._walk.visit(self.graph.nodes[index]):
                self.leaks.append(leaking)
                return index
            self.graph.folder.fold(self.graph.nodes[index], self.facts)
            self._measure(self.graph.nodes[index].output)
        return None

    def visit_all(
        self, new_dim: Callable[[str, str, int], Size], renamed: Collection[Size] = ()
    ) -> None:
        """Walk on past leaks. Each size that then cannot be inferred becomes a new dim.

        So does each size in `renamed`, and the node that makes it runs on the host.
        """
        for index, node in enumerate(self.graph.nodes):
            leaks = self.visit([index]) is not None
            names = [*self.graph.reads[index], *filter(None, node.output)]
            if leaks or any(isinstance(self.facts[name], Opaque) for name in names):
                self.hosts.add(index)
                self._at_real_sizes(node, self.graph.reads[index], new_dim)
                if not leaks and not any(isinstance(self.facts[n], Opaque) for n in names):
                    reason = "the size of its result depends on the data"
                    self.leaks.append(LeakingNode(origin_of(node), reason, frozenset()))
            for name in node.output if renamed else ():
                if isinstance(y := self.facts.get(name), Tensor) and set(y.shape) & {*renamed}:
                    self.hosts.add(index)
                    sizes = [
                        new_dim(node.op_type, name, axis) if size in renamed else size
                        for axis, size in enumerate(y.shape)
                    ]
                    self.facts[name] = Tensor(y.name, y.dtype, axes_of(sizes))

    def requirements(self) -> list[Requirement]:
        """In the order of the graph, each condition once, in its strongest form."""
        kept: dict[tuple[Size, bool, bool, bool], Requirement] = {}
        for each in self.builder.requirements:
            kept.setdefault((each.condition, each.real_only, each.certain, each.spares_parts), each)
        return list(kept.values())

    def stage(self, outputs: Iterable[str]) -> Static:
        results = {name: self._compacted(name) for name in outputs}
        inputs, returned, kept = with_state_in_place(self.builder.caches, self.inputs, results)
        replaced = {name: x for name, x in self.inputs.items() if self.facts[name].name != x.name}
        flag = {x.name: x for x in [self.builder.failed_check] if x}
        returned = {**returned, **flag}
        program = self.builder.program(inputs, returned, self.facts | replaced | flag)
        screening = Screening(program, self.builder, self.graph.weights)
        watched = to_watch(program, self.graph.target)
        probes = [y for step, x in screening.operands if (y := self._probe(program, step, x))]
        if probes:
            wanted = {x.name: x for x in probes} | dict(returned)
            program = replace(self.builder.program(inputs, wanted, program.facts), outputs=returned)
        program = replace(program, watched=(*dict.fromkeys([*watched, *(x.name for x in probes)]),))
        if self.graph.target.narrows or self.graph.target.rounds_integers:
            self._require_32_bits(program)
        extents = [size for size in self.builder.extents if is_padded(size)]
        stage = Static(program, self.inputs, results, self.requirements(), extents, kept=kept)
        return replace(stage, screened=screening.inputs, failure_flag=next(iter(flag), ""))

    def _probe(self, program: Program, reader: Step, x: Tensor) -> Tensor | None:
        node = self.node_for(reader.origin)
        if reader in program.steps:
            return probe(node, reader, x)
        with suppress(Leak):
            return probe_in_subgraph(node, program, reader, x)
        self._refuse_padding(program, reader, "may meet a NaN that no check can see")
        return None

    def _require_32_bits(self, program: Program) -> None:
        """Keep what steps compute from positions within the provider's integers.

        A request that breaks this is compiled at its own size, where onnxruntime folds those steps.
        """
        for step in wide_steps(program):
            self._refuse_padding(program, step, "reads a constant that the provider would narrow")
        for step in nested(program.steps):
            facts = [*map(program.tensors.get, (*step.inputs, *step.outputs))]
            dims = padded_dims(size for x in facts for size in scalars(x))
            for most in map(wide_magnitude, facts if dims else ()):
                if most is not None:
                    if at_least(LARGEST_INT32, most) == 0:  # Every request then takes that way out.
                        most *= minimum(dim(min(dims)), 1)
                    self.node_for(step.origin).require(most, "<=", LARGEST_INT32, real_only=True)

    def _refuse_padding(self, program: Program, step: Step, words: str) -> None:
        """Have every request compiled at its own size, if padding reaches this step."""
        facts = map(program.tensors.get, (*step.inputs, *step.outputs))
        if dims := padded_dims(size for x in facts for size in scalars(x)):
            self.node_for(step.origin).require(minimum(dim(min(dims)), 1), "<=", 0, real_only=True)
            self.builder.requirements[-1] = replace(self.builder.requirements[-1], words=words)

    def node_for(self, origin: Origin) -> Node:
        """A node for steps that no rule emits."""
        identity = operator("", "Identity", self.graph.opsets[""])
        return Node(self.builder, self._walk, identity, origin, {})

    def _at_real_sizes(
        self, node: NodeProto, reads: Iterable[str], new_dim: Callable[[str, str, int], Size]
    ) -> None:
        """Emit a node for the host. A size that neither ONNX nor the rule knows is a new dim."""
        found = self._unpadded_results(node, reads)

        def unknown(name: str, axis: int) -> Size:
            is_known = name in found and axis < found[name].rank
            return found[name].shape[axis] if is_known else new_dim(node.op_type, name, axis)

        types = {
            name: helper.make_tensor_type_proto(
                helper.np_dtype_to_tensor_dtype(y.dtype), [None] * y.rank
            )
            for name, y in found.items()
        }
        self._walk.as_it_is(node, unknown, ChainMap(types, self.graph.declared))

    def _unpadded_results(self, node: NodeProto, reads: Iterable[str]) -> dict[str, Tensor]:
        """The shapes of a node's results, from its rule. Without padding, no repair can fail."""
        given = {name: x for name in reads if type(x := self.facts[name]) is Tensor}
        padded = padded_dims(size for x in given.values() for size in scalars(x))
        if not padded or given.keys() != {*reads}:
            return {}
        builder = self.graph.builder(self.builder.witness)
        facts: dict[str, Fact] = {name: _unpadded(x) for name, x in given.items()}
        Walk(builder, facts).visit(node)
        guesses = (r for r in builder.requirements if not r.certain and r.right != 1)
        if builder.decided or builder.unreliable or any(guesses):
            return {}
        real = {Variable(name, Kind.BUCKET): dim(name) for name in padded}
        results = {n: y for n in node.output if type(y := facts.get(n)) is Tensor}
        shapes = {n: [substitute(size, real) for size in y.shape] for n, y in results.items()}
        return {
            name: Tensor(name, results[name].dtype, axes_of(shape))
            for name, shape in shapes.items()
            if not any(map(shrinks, shape))
        }

    def _extend_masks(self) -> None:
        for name, x in self.inputs.items():
            if isinstance(x, Tensor) and x.padded_axes and name not in self.graph.outputs:
                self.facts[name] = like_its_start(self.node_for(Origin(name, "input")), x)

    def _measure(self, names: Iterable[str]) -> None:
        for name in names:
            if (
                name in self.offsets
                and isinstance(x := self.facts[name], Tensor)
                and x.value is None
            ):
                sizes = np.array(measured(self.node_for(Origin(name, "offset")), x), object)
                self.facts[name] = x.but(value=sizes if x.rank else sizes.reshape(()))

    def _compacted(self, name: str) -> Fact:
        fact = self.facts[name]
        if isinstance(fact, Opaque):
            return fact
        return compact(self.node_for(Origin(name, "output")), fact)


# What exporters and ONNX's inference make up: unk__12, Rangeoutput_dim_0, u0, 2*s1.
_MADE_UP = re.compile(r"unk_.*|.*_dim_\d+|.*_o\d+_+d\d+|[su]\d+|.*\W.*")


class DataDims:
    """Names each dim as the model declares its axis, or else in the style of `range_length`."""

    def __init__(self, graph: Graph, signature: Signature) -> None:
        self.by_place: dict[str, str] = {}  # By `tensor:axis`, which names a dim as well.
        self._graph = graph
        self._taken = {n for each in signature.inputs.values() for n in each.declared}

    def name(self, op: str, tensor: str, axis: int) -> str:
        tensor = tensor.removesuffix("~single")  # The name of a float16 value in float32.
        if (place := f"{tensor}:{axis}") not in self.by_place:
            base = f"{op.lower()}_length"
            numbered = (f"{base}_{number}" for number in itertools.count(2))
            names = itertools.chain(self._declared(tensor, axis), [base], numbered)
            self.by_place[place] = next(name for name in names if name not in self._taken)
            self._taken.add(self.by_place[place])
        return self.by_place[place]

    def _declared(self, tensor: str, axis: int) -> list[str]:
        kind = self._graph.declared.get(tensor)
        names = [dim.dim_param for dim in kind.tensor_type.shape.dim] if kind else []
        return [
            n for n in names[axis : axis + 1] if not is_placeholder(n) and not _MADE_UP.fullmatch(n)
        ]
