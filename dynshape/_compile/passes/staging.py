"""Cutting a model into static stages and the nodes that must run between them at real sizes."""

from collections.abc import Collection, Mapping, Sequence

from dynshape._compile.ir.facts import Fact, Tensor, scalars
from dynshape._compile.ir.registry import Trait, is_random, operator_of
from dynshape._compile.passes.bounding import bounded_stage, falls_short
from dynshape._compile.passes.stages import AnalysedStage, Host, Static
from dynshape._compile.passes.survey import Survey, fed
from dynshape._compile.passes.walk import origin_of
from dynshape._compile.passes.windows import global_nodes
from dynshape._model.traverse import all_nodes
from dynshape._plan.values import Requirement, SizeTensor
from dynshape._sizes import all_dims, padded_dims

_LEAST_LIGHT_NODES = 8


class Stager:
    """Cuts a walked model into stages. Arrays pass between them at their real sizes.

    A value that follows from sizes or weights alone is computed in each stage that needs it.
    """

    def __init__(
        self, survey: Survey, new_dims: Collection[str], witness: Mapping[str, int] | None
    ) -> None:
        self._survey, self._graph, self._witness = survey, survey.graph, witness
        self._new_dims = frozenset(new_dims)
        nodes = self._graph.nodes
        self._makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
        self._heavy = {i for i in range(len(nodes)) if self._is_heavy(i)} - survey.hosts
        # A new dim that no heavy node has is not worth buckets.
        self._light = set(new_dims).difference(*map(self._dims, self._heavy))
        self._hosts = survey.hosts | {i for i in range(len(nodes)) if self._dims(i) & self._light}
        self._early = self._ahead_of_the_graphs()
        self._hosts |= self._early | self._after_the_host_on_sizes()
        self._known = {
            name: fact
            for name, fact in survey.facts.items()
            if isinstance(fact, Tensor) and fact.value is not None and name in self._makers
            if self._makers[name] not in self._hosts and name not in self._graph.outputs
        }
        self._copied: set[int] = set()
        for index, node in enumerate(nodes):
            derived = all(map(self._is_everywhere, self._graph.reads[index]))
            known = all(name in self._known for name in node.output)
            if known or (derived and self._is_repeatable(index)):
                self._copied.add(index)

    def stages(self) -> list[AnalysedStage]:
        while True:
            groups = self._groups()
            idle = [g for g in groups if g[0] not in self._hosts and not self._is_worth_a_graph(g)]
            if idle:
                self._hosts.update(*idle)
                continue
            built = [self._stage(group, groups) for group in groups]
            if leaking := [stage for stage in built if isinstance(stage, int)]:
                self._hosts.update(leaking)
                self._copied.difference_update(leaking)
                continue
            pairs = zip(groups, built, strict=True)
            if moved := {i for g, s in pairs if isinstance(s, Static) for i in self._prelude(g, s)}:
                self._hosts |= moved
                continue
            # A static stage has no outputs if later ones only read the shapes of its results.
            return [
                s for s in built if isinstance(s, Host) or (isinstance(s, Static) and s.outputs)
            ]

    def requirements(self) -> list[Requirement]:
        """Those of the whole graph. Nodes at real sizes may be empty, or take another branch.

        The shapes of their results are checked, but not a value that the branch has decided.
        """
        known = (
            name
            for name, x in self._survey.facts.items()
            if isinstance(x, Tensor) and x.value is not None
        )
        valued = {origin_of(self._graph.nodes[self._makers[n]]) for n in known if n in self._makers}
        return [
            each
            for each in self._survey.requirements()
            if (each.relation, each.right) != (">=", 1)
            or not all_dims([each.left]) & self._light
            or (each.picks_branch and each.origin in valued)
        ]

    def _ahead_of_the_graphs(self) -> set[int]:
        """The host's nodes that follow from inputs of integers, with the light nodes before them.

        They make positions or masks, say from a grid. Running them first saves a static stage.
        """
        graph, facts, given = self._graph, self._survey.facts, self._input_dims()

        def is_stored(name: str) -> bool:
            """Whether any stage can compute it from the weights, or from the inputs' sizes."""
            if name not in self._makers:
                return name not in self._survey.inputs
            x, is_free = facts[name], self._makers[name] not in self._hosts
            is_known = (
                isinstance(x, Tensor) and x.value is not None and all_dims(scalars(x)) <= given
            )
            return (
                is_free and name not in graph.outputs and (is_known or self._makers[name] in copied)
            )

        def is_whole(name: str) -> bool:
            x = self._survey.inputs.get(name)
            return isinstance(x, Tensor) and x.dtype.kind in "iub"

        copied: set[int] = set()
        sources: dict[int, list[int]] = {}  # Of each node that could run first.
        for index, names in enumerate(graph.reads):
            others = [name for name in names if not is_stored(name)]
            if not others and self._is_repeatable(index):
                copied.add(index)
            makers = [self._makers.get(name, -1) for name in others if not is_whole(name)]
            if index not in self._heavy and all(maker in sources for maker in makers):
                sources[index] = makers
        early = self._hosts & sources.keys()
        for index in reversed(sources):
            early.update(sources[index] if index in early else ())
        return early

    def _after_the_host_on_sizes(self) -> set[int]:
        """The nodes that no data reaches, after one that is on the host, if a device may round.

        With fixed sizes onnxruntime folds them all, but a later stage would take them for data.
        """
        graph, given = self._graph, self._input_dims()
        data, hosted, found = set(self._survey.inputs), set[str](), set[int]()
        for index, node in enumerate(graph.nodes):
            facts = [self._survey.facts[name] for name in node.output if name]
            is_known = all(isinstance(y, Tensor) and y.value is not None for y in facts)
            if is_known and all_dims(size for y in facts for size in scalars(y)) <= given:
                continue
            if is_random(node, self._survey.facts) or not data.isdisjoint(graph.reads[index]):
                data.update(node.output)
            elif index in self._hosts or not hosted.isdisjoint(graph.reads[index]):
                hosted.update(node.output)
                found.add(index)
        return found if graph.target.is_inexact else set()

    def _prelude(self, group: Sequence[int], stage: Static) -> set[int]:
        """The nodes before a stage's first weights, if they alone keep it from being tiled.

        A speech model, say, aligns its phonemes and draws its noise before the vocoder. That costs
        little on the host, and one graph then serves any size of a dim that the data decides.
        """
        if not (dims := sorted(stage.dims & self._new_dims)):
            return set()
        graph = self._graph
        heavy = self._heavy.intersection(group)
        weighted = {i for i in heavy if any(map(self._is_everywhere, graph.reads[i]))}
        after = set(weighted)
        for index in group:
            if any(self._makers.get(name) in after for name in self._reads([index])):
                after.add(index)
        for dim in dims if weighted else ():
            origins = global_nodes(stage.program, dim)
            nodes = {i: [graph.nodes[each] for each in (i, *self._closure([i]))] for i in group}
            culprits = {i for i in group if not origins.isdisjoint(map(origin_of, nodes[i]))}
            if culprits and culprits.isdisjoint(after):
                return set(group) - after
        return set()

    def _is_worth_a_graph(self, group: Sequence[int]) -> bool:
        """Whether a group has a heavy node or, on an NPU, many light nodes that the NPU takes."""
        if not self._heavy.isdisjoint(group):
            return True
        target, nodes = self._graph.target, self._graph.nodes
        taken = sum(target.runs(nodes[index].op_type) for index in group)
        return target.is_npu and bool(self._heavy) and taken >= _LEAST_LIGHT_NODES

    def _is_repeatable(self, index: int) -> bool:
        """Whether each stage that needs the results of a node may compute them for itself."""
        node = self._graph.nodes[index]
        is_returned = not set(node.output).isdisjoint(self._graph.outputs)
        is_light = index not in self._hosts and index not in self._heavy
        is_plain = self._has(index, Trait.NONE) and not is_random(node, self._survey.facts)
        return is_light and is_plain and not is_returned

    def _is_heavy(self, index: int) -> bool:
        """A loop or a branch is as heavy as the nodes in it."""
        inner = all_nodes([self._graph.nodes[index]])
        return any(Trait.HEAVY in operator_of(node, self._graph.opsets).traits for node in inner)

    def _has(self, index: int, trait: Trait) -> bool:
        rule = operator_of(self._graph.nodes[index], self._graph.opsets).rule
        return bool(rule and trait in rule.traits)

    def _dims(self, index: int) -> frozenset[str]:
        names = [*self._graph.reads[index], *filter(None, self._graph.nodes[index].output)]
        return padded_dims(size for name in names for size in scalars(self._survey.facts[name]))

    def _is_everywhere(self, name: str) -> bool:
        if name in self._survey.inputs:
            return False
        return name not in self._makers or self._makers[name] in self._copied

    def _groups(self) -> list[list[int]]:
        """Group the nodes by stage, each as early as it can run. Odd levels are on the host."""
        levels: dict[int, int] = {}
        sized = dict.fromkeys(self._input_dims(), 0)  # The first level that knows each dim.
        for index in range(len(self._graph.nodes)):
            if index in self._copied:
                continue
            read = self._reads([index])
            makers = [self._makers.get(name) for name in read]
            supplied = all_dims(size for name in read for size in scalars(self._known.get(name)))
            level = max((levels[maker] for maker in makers if maker in levels), default=0)
            level = max([level, *(sized[dim] for dim in supplied)])
            level += (level + (index in self._hosts)) % 2
            level += 2 * self._must_wait(index, level, levels)
            levels[index] = level = -1 if index in self._early else level
            for dim in self._dims(index):
                sized.setdefault(dim, level + 1)
        return [[i for i in levels if levels[i] == level] for level in sorted({*levels.values()})]

    def _must_wait(self, index: int, level: int, levels: Mapping[int, int]) -> bool:
        """Whether a node is kept out of the first stage that has its inputs."""
        return False

    def _reads(self, group: Sequence[int]) -> list[str]:
        """What these nodes read, and the copied nodes that they need."""
        return [n for i in (*group, *sorted(self._closure(group))) for n in self._graph.reads[i]]

    def _input_dims(self) -> frozenset[str]:
        return all_dims(size for fact in self._survey.inputs.values() for size in scalars(fact))

    def _closure(self, group: Sequence[int]) -> set[int]:
        """The copied nodes that `group` needs. The search stops at values that are known."""
        found, pending = set[int](), list(group)
        while pending:
            for name in self._graph.reads[pending.pop()]:
                maker = self._makers.get(name)
                if maker in self._copied and maker not in found and name not in self._known:
                    found.add(maker)
                    pending.append(maker)
        return found

    def _stage(self, group: list[int], groups: list[list[int]]) -> AnalysedStage | int:
        """The stage of these nodes, or a node that turns out to leak."""
        graph, facts, on_host = self._graph, self._survey.facts, group[0] in self._hosts
        indices = sorted({*group, *self._closure(group)})
        made = {name for index in indices for name in graph.nodes[index].output}
        wanted = {*graph.outputs}
        wanted.update(n for other in groups if other is not group for n in self._reads(other))
        wanted.update(n for index in self._survey.hosts for n in graph.nodes[index].output)
        if on_host:  # A shape that is read as a value must be checked, since `x[:1]` may be empty.
            wanted.update(n for index in self._copied for n in graph.reads[index])
        outputs = [n for i in group for n in graph.nodes[i].output if n and n in wanted]
        read = [name for index in indices for name in graph.reads[index] if name not in made]
        if group is groups[0]:
            outputs += (passed := [name for name in graph.outputs if name not in self._makers])
            read += passed
        known = {name: self._known[name] for name in read if name in self._known}
        sources = self._makers.keys() | self._survey.inputs.keys()
        inputs = {name: facts[name] for name in read if name in sources and name not in known}
        return (self._host if on_host else self._static)(indices, inputs, outputs, known)

    def _static(
        self,
        indices: list[int],
        inputs: Mapping[str, Fact],
        outputs: list[str],
        known: Mapping[str, Tensor],
    ) -> Static | int:
        graph = self._graph
        padded: dict[str, Fact] = {
            name: fed(name, x, x.shape) if isinstance(x, Tensor) else x
            for name, x in inputs.items()
        }

        def walked(uses_upper_bounds: bool) -> tuple[Survey, int | None]:
            builder = graph.builder(self._witness, trusts_nothing=True)
            builder.uses_upper_bounds = uses_upper_bounds
            survey = Survey(graph, builder, padded)
            survey.facts.update({n: builder.constant(x.value, x.dtype) for n, x in known.items()})
            return survey, self._visit(survey, indices, outputs)

        survey, leaking = walked(False)
        if leaking is not None:
            return leaking
        bounded = bounded_stage(walked(True)[0], outputs) if falls_short(survey) else None
        return bounded or survey.stage(outputs)

    def _visit(self, survey: Survey, indices: Sequence[int], outputs: Sequence[str]) -> int | None:
        return survey.visit(indices)

    def _host(
        self,
        indices: list[int],
        inputs: Mapping[str, Fact],
        outputs: list[str],
        known: Mapping[str, Tensor],
    ) -> Host:
        sizes = [
            SizeTensor(name, x.dtype, x.shape, tuple(x.value.flat))
            for name, x in known.items()
            if x.value is not None
        ]
        results = {name: self._survey.facts[name] for name in outputs}
        return Host([self._graph.nodes[index] for index in indices], inputs, results, sizes)
