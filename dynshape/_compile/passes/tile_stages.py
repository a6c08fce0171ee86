"""The stages of a model whose tiles share their statistics.

A mean over a tiled dim is known only once every tile has run. So a stage ends at the tensor that
the mean is taken of, the host gathers the mean from each tile, and a later stage takes it as an
input. Each stage is then analysed as a model of its own, and must have nothing but windows.
"""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np
from onnx import NodeProto

from dynshape._compile.ir.dependence import Claims, Summary, grows
from dynshape._compile.ir.facts import FLOAT32, FLOAT64, Axis, Fact, Tensor, axes_of, scalars
from dynshape._compile.ir.registry import Trait, operator_of
from dynshape._compile.passes.analysis import Analysis, Constraints, settled
from dynshape._compile.passes.stages import Host, Static
from dynshape._compile.passes.staging import Stager
from dynshape._compile.passes.survey import Graph, Survey
from dynshape._compile.rules.standard.reshape import factors_of, reshaped
from dynshape._model.traverse import subgraphs
from dynshape._plan.statistics import Statistic
from dynshape._plan.values import Origin
from dynshape._plan.windows import Window
from dynshape._sizes import Point, all_dims, exact_quotient, padded_dims, product

# Tiles that overlap by more than this share of their bucket cost more than another stage does.
_MOST_OVERLAP = Fraction(1, 4)
_LONG = 2**20 * 3**4 * 5**2  # A size that strides divide.
_ORDINARY_SIZES: Any = np.arange(512, 640)


def analyse_for_tiles(
    graph: Graph, ordinary: Analysis, constraints: Constraints, maxima: Mapping[str, int]
) -> Analysis:
    """The variant of an analysis for requests above these maxima. It may be that analysis."""
    signature = ordinary.signature
    unpadded = frozenset(name for name in ordinary.free if not ordinary.is_padded(name))
    constraints = replace(constraints, unpadded=constraints.unpadded | unpadded, state={})
    survey, sizes = settled(graph, signature, constraints, past_leaks=True)
    point = Point(dict.fromkeys(sizes, _LONG))
    largest: dict[str, int] = {}
    # With no maximum nothing is tiled, but `explain` still says how it would be.
    maxima = maxima or dict.fromkeys(sizes, _LONG)
    for name in sorted(sizes.keys() & maxima.keys()):
        for dim in padded_dims([sizes[name]]):
            most = maxima[name] * _LONG // max(point(sizes[name]), 1)
            largest[dim] = min(largest.get(dim, most), most)
    stager = TileStager(survey, sizes.keys() - signature.dims, constraints.witness, largest)
    if constraints.allows_cpu:
        stager.move_uneven_windows()
    stages = stager.stages()
    if not constraints.allows_cpu and any(isinstance(s, Host) and s.nodes for s in stages):
        return ordinary
    statics = [stage for stage in stages if isinstance(stage, Static)]
    return replace(
        ordinary,
        sizes=sizes,
        requirements=[*stager.requirements(), *(r for s in statics for r in s.requirements)],
        stages=stages,
        outputs={name: survey.facts[name] for name in graph.outputs},
        repairs=[repair for stage in statics for repair in stage.program.repairs],
    )


class TileStager(Stager):
    """`largest` holds the dims that may be tiled, each with its largest bucket.

    Each statistic becomes a node with no operator, so that it is placed like any other node.
    """

    def __init__(
        self,
        survey: Survey,
        new_dims: Collection[str],
        witness: Mapping[str, int] | None,
        largest: Mapping[str, int],
    ) -> None:
        self._largest = largest
        self._statistics: dict[int, Statistic] = {}
        self._norms: dict[int, Statistic] = {}  # What each norm is given.
        self._overlaps: dict[int, dict[str, Fraction]] = {}
        self._moved: set[int] = set()  # The nodes that the ordinary stages leave to the host.
        ordinary = Stager(survey, new_dims, witness)
        if survey.hosts:
            ordinary.stages()
        super().__init__(self._with_statistics(survey, ordinary), new_dims, witness)
        self._hosts |= self._moved
        self._copied -= self._moved
        self._copied.update(filter(self._is_cheap_to_repeat, range(len(self._graph.nodes))))
        self._hosts.update(filter(self._reads_whole_size, range(len(self._graph.nodes))))
        for index, statistic in self._statistics.items():
            if self._is_on_host(statistic.source):
                self._hosts.add(index)

    def move_uneven_windows(self) -> None:
        """Leave to the host each node that has a window only at some sizes.

        A Resize to the size of a skip connection is one: at an odd size, its scale is not 2.
        """
        for index, node in enumerate(self._graph.nodes):
            claims = None if index in self._copied else _claims_of(self._survey, node)
            windows = [claims.along(dim) for dim in self._largest] if claims else []
            for condition in (each.provided for each in windows if isinstance(each, Window)):
                point = Point(dict.fromkeys(all_dims([condition]), _ORDINARY_SIZES))
                if not np.all(point.scalar(condition)):
                    self._hosts.add(index)

    def _with_statistics(self, survey: Survey, ordinary: Stager) -> Survey:
        """A copy of the survey in which a statistic replaces each reduction, or precedes a norm."""
        marked, graph, hosts = copy.copy(survey), copy.copy(survey.graph), ordinary._hosts
        marked.graph, marked.facts, marked.hosts = graph, dict(survey.facts), set()
        graph.nodes, graph.reads, graph.names = [], [], set(graph.names)
        names = {fact.name: name for name, fact in survey.inputs.items()}
        for index, node in enumerate(survey.graph.nodes):
            reads, claims = survey.graph.reads[index], _claims_of(survey, node)
            summary = None if index in hosts or not claims else claims.summary
            if summary and not self._grows(*(Axis(summary.x.shape[i]) for i in summary.axes)):
                summary = None
            if summary and index in ordinary._copied:
                summary = replace(summary, kinds=())  # It follows from sizes: tiles add nothing.
            found = summary and summary.kinds and _statistic(marked, node, summary, names)
            for name in filter(None, node.output):
                names.setdefault(survey.facts[name].name, name)
            if summary and found:
                self._statistics[len(graph.nodes)] = found
                graph.nodes.append(NodeProto(input=[found.source], output=found.results))
                graph.reads.append([found.source])
                graph.names.update(found.results)
                if summary.epsilon is None:
                    continue
                self._norms[len(graph.nodes)] = found
                reads = [*reads, *found.results]
            if index in survey.hosts or (summary and not summary.kinds):
                marked.hosts.add(len(graph.nodes))
            elif index in hosts:
                self._moved.add(len(graph.nodes))
            graph.nodes.append(node)
            graph.reads.append(reads)
        return marked

    def _is_on_host(self, name: str) -> bool:
        maker = self._makers.get(name)
        return maker is None or maker in self._hosts or maker in self._statistics

    def _grows(self, *axes: Axis) -> bool:
        return any(grows(axis.size, dim) for axis in axes for dim in self._largest)

    def _is_cheap_to_repeat(self, index: int) -> bool:
        """A view, or a dequantiser. Each stage makes its own, so that only the input is passed."""
        node, facts = self._graph.nodes[index], self._survey.facts
        if index in self._hosts or index in self._statistics or len(node.output) != 1:
            return False
        x, y = facts.get(node.input[0] if node.input else ""), facts.get(node.output[0])
        if not isinstance(x, Tensor) or y is None or node.output[0] in self._graph.outputs:
            return False
        viewed = _viewed(self._survey, y)
        is_view = x.name in (y.name, viewed and viewed.name) and not any(a.factors for a in x.axes)
        return is_view or self._has(index, Trait.DEQUANTIZES)

    def _reads_whole_size(self, index: int) -> bool:
        """Whether a node needs a size that only the host knows, as when it divides a sum by it."""
        if index in self._copied or index in self._statistics:
            return False
        node, facts = self._graph.nodes[index], self._survey.facts
        own = (facts[name] for name in (*self._graph.reads[index], *filter(None, node.output)))
        in_shapes = all_dims(size for x in own if isinstance(x, Tensor) for size in x.shape)
        read = (self._known.get(name) for name in self._reads([index]))
        dims = all_dims(size for fact in read for size in scalars(fact)) - in_shapes
        return not dims.isdisjoint(self._largest)

    def _is_worth_a_graph(self, group: Sequence[int]) -> bool:
        """Always, since even light nodes take only one tile's memory on the provider."""
        return True

    def _ahead_of_the_graphs(self) -> set[int]:
        """No node runs ahead, since it could not wait for a statistic there."""
        return set()

    def _prelude(self, group: Sequence[int], stage: Static) -> set[int]:
        """Nothing, since the ordinary stages have moved the prelude to the host already."""
        return set()

    def _must_wait(self, index: int, level: int, levels: Mapping[int, int]) -> bool:
        """A node waits for a statistic of that stage, or if the tiles would overlap too much."""
        makers = (self._makers.get(name) for name in self._reads([index]))
        beside = [maker for maker in makers if maker is not None and levels.get(maker) == level]
        own = self._overlaps[index] = {dim: self._overlap(index, dim) for dim in self._largest}
        if not self._statistics.keys().isdisjoint(beside):
            return True
        if index in self._hosts:  # The shapes of its results are checked before they are summed.
            return index in self._statistics and bool(beside)
        total = {
            dim: own[dim] + max((self._overlaps[maker][dim] for maker in beside), default=0)
            for dim in own
        }
        for dim, most in self._largest.items():
            if 0 < own[dim] < total[dim] > most * _MOST_OVERLAP:
                return True
        self._overlaps[index] = total
        return False

    def _overlap(self, index: int, dim: str) -> Fraction:
        """About how many positions of the dim a node's window takes from a tile."""
        claims = _claims_of(self._survey, self._graph.nodes[index])
        if index in self._statistics or not claims:
            return Fraction(0)
        if not isinstance(window := claims.along(dim), Window):
            return Fraction(0)
        given = (x for x in claims.inputs if isinstance(x, Tensor))
        length = next((n for x in given for n in x.shape if grows(n, dim)), 0)
        point = Point(dict.fromkeys(all_dims([length, window.before, window.after]), _LONG))
        lost = max(sum(window.reach(point)) + 1 - max(window.stride, 1), 0)
        return Fraction(lost * _LONG, point(length) or 1).limit_denominator(64)

    def _passed(self, name: str, x: Fact) -> Fact:
        """A tensor as it lies between two stages: with an axis of its own for each tiled factor."""
        if not isinstance(x, Tensor) or not self._grows(*(a for a in x.axes if a.factors)):
            return x
        if self._is_on_host(name) or name in (*self._graph.outputs, *self._reads([*self._hosts])):
            return x
        return Tensor(x.name, x.dtype, axes_of(factors_of(x.axes)))

    def _static(
        self,
        indices: list[int],
        inputs: Mapping[str, Fact],
        outputs: list[str],
        known: Mapping[str, Tensor],
    ) -> Static | int:
        for index in self._statistics.keys() & indices:
            if self._statistics[index].source in inputs:
                return index  # The host has that tensor already.
        nodes, results, statistics = self._apart(indices, outputs)
        results = list(dict.fromkeys([*results, *(each.source for each in statistics)]))
        passed = {name: self._passed(name, x) for name, x in inputs.items()}
        if isinstance(stage := super()._static(nodes, passed, results, known), int):
            return stage
        return replace(stage, statistics=statistics)

    def _host(
        self,
        indices: list[int],
        inputs: Mapping[str, Fact],
        outputs: list[str],
        known: Mapping[str, Tensor],
    ) -> Host:
        nodes, results, statistics = self._apart(indices, outputs)
        return replace(super()._host(nodes, inputs, results, known), statistics=statistics)

    def _apart(
        self, indices: Sequence[int], outputs: Sequence[str]
    ) -> tuple[list[int], list[str], list[Statistic]]:
        """The true nodes of a stage, those of their results that are read, and its statistics."""
        own = [self._statistics[index] for index in indices if index in self._statistics]
        own = [each for each in own if not each.results.keys().isdisjoint(outputs)]
        gathered = {name for each in own for name in each.results}
        nodes = [index for index in indices if index not in self._statistics]
        return nodes, [n for n in outputs if n not in gathered], [*map(self._as_passed, own)]

    def _as_passed(self, statistic: Statistic) -> Statistic:
        x = self._survey.facts[statistic.source]
        if not isinstance(x, Tensor) or self._passed(statistic.source, x) is x:
            return statistic
        owners = [index for index, axis in enumerate(x.axes) for _ in factors_of([axis])]
        return replace(
            statistic, axes=tuple(i for i, n in enumerate(owners) if n in statistic.axes)
        )

    def _visit(self, survey: Survey, indices: Sequence[int], outputs: Sequence[str]) -> int | None:
        for name in survey.inputs:
            _view(survey, name, self._survey.facts[name])
        for index in indices:
            given = self._norms[index].results.items() if index in self._norms else ()
            survey.builder.statistics = {
                kind: x for name, kind in given if isinstance(x := survey.facts[name], Tensor)
            }
            if survey.visit([index]) is not None:
                return index
        for name in outputs:
            if (passed := self._passed(name, y := self._survey.facts[name])) is not y:
                _view(survey, name, passed)
        survey.facts.update(survey.inputs)  # The views of the inputs must not take their names.
        return None


def _claims_of(survey: Survey, node: NodeProto) -> Claims | None:
    """The claims of a node's own rule, and not those of a node inside it."""
    x, y = (survey.facts.get(names[0]) if names else None for names in (node.input, node.output))
    step = survey.builder.makers.get(y.name) if y else None
    if not (x and step and operator_of(node, survey.graph.opsets).rule) or any(subgraphs(node)):
        return None
    first = step.claims.inputs[0] if step.claims.inputs else None
    return step.claims if first and first.name == x.name else None


def _viewed(survey: Survey, y: Fact) -> Tensor | None:
    """The tensor that `y` is a view of."""
    step = survey.builder.makers.get(y.name)
    x = step.facts[0] if step and (step.domain, step.op) == ("", "Reshape") else None
    return x if isinstance(x, Tensor) else None


def _statistic(
    survey: Survey, node: NodeProto, summary: Summary, names: Mapping[str, str]
) -> Statistic | None:
    """The statistic that a node takes. For a norm, its facts are added to the survey.

    `names` maps the names of facts to those of the model.
    """
    x, y, axes = summary.x, survey.facts[node.output[0]], tuple(summary.axes)
    assert isinstance(y, Tensor)
    sources = [(x, axes)]
    # Through a view, a group norm's statistics are those of each channel, pooled.
    count, source = product(x.shape[axis] for axis in axes), x
    while axes == tuple(range(axes[0], x.rank)) and (viewed := _viewed(survey, source)):
        source = viewed
        pooled = (exact_quotient(count, product(source.shape[i:])) for i in range(source.rank))
        first = next((axis for axis, size in enumerate(pooled) if isinstance(size, int)), None)
        if first is not None:
            sources.append((source, tuple(range(first, source.rank))))
    named = [(names[each.name], over) for each, over in sources if each.name in names]
    if not named:
        return None
    if summary.epsilon is None:
        results = {node.output[0]: summary.kinds[0]}
        return Statistic(*named[-1], results, y.shape, y.dtype)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    results = {survey.builder.name(f"{node.output[0]}~{kind}"): kind for kind in summary.kinds}
    survey.facts.update({name: Tensor(name, dtype, axes_of(shape)) for name in results})
    return Statistic(*named[-1], results, shape, dtype, summary.epsilon)


def _view(survey: Survey, name: str, like: Fact) -> None:
    """Give a tensor the shape of `like`, as a Reshape node of the model would."""
    x = survey.facts[name]
    if isinstance(x, Tensor) and isinstance(like, Tensor) and x.shape != like.shape:
        node = survey.node_for(Origin(name, "Reshape"))
        node.pointwise(x)
        survey.facts[name] = y = reshaped(node, x, like.shape)
        node.claims.inputs, node.claims.outputs = [x], [y]
