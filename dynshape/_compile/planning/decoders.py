"""The buckets that a decoder gets without asking: a graph for one token, and one context."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from dynshape._compile.planning.limits import limits_of
from dynshape._compile.planning.selection import select
from dynshape._compile.proofs import Flow
from dynshape._compile.proofs.flow import Unproven
from dynshape._config.buckets import LARGEST_SIZE, Adaptive, Buckets, Fixed, Follows
from dynshape._config.policy import Policy
from dynshape._config.settings import Role, Setting, SettingSource
from dynshape._plan import Signature
from dynshape._sizes import Point, Size, Variable, all_dims, atom_of, dim

# Past this, a cache climbs the open ladder, whose next rungs are at least 256 positions apart.
_FIRST_CONTEXT = 512
_WHERE = "the defaults for a model with a cache"


def for_a_decoder(policy: Policy, signature: Signature, flows: Sequence[Flow]) -> Policy:
    """The policy, with defaults for the dims of a cache and its tokens. Listed sizes are kept."""
    found = next(filter(None, map(_Decoder.of, flows)), None)
    if not found or policy.padding == "plain":
        return policy
    chosen, unmatched = select(signature, policy.settings)
    joint = {name for each in policy.combinations for name in select(signature, each)[0]}
    if not (added := dict(found.settings(chosen, joint))):
        return policy
    named = [replace(setting, key=name) for name, setting in (chosen | added).items()]
    return replace(policy, settings=(*named, *unmatched))


class _Decoder:
    """A branch of a model, in which each step lengthens the dims `caches` by the dim `tokens`."""

    def __init__(self, flow: Flow, tokens: str, caches: Sequence[str]) -> None:
        self._flow, self._tokens, self._caches = flow, tokens, caches
        self._limits = {name: most for name, (most, _) in limits_of(flow.requirements).items()}

    @classmethod
    def of(cls, flow: Flow) -> "_Decoder | None":
        growth: dict[str, str] = {}
        for name, output in flow.state.items():
            try:
                sizes = zip(flow.tensor(name).shape, flow.tensor(output).shape, strict=False)
            except Unproven:
                continue
            for old, new in sizes:
                cache, tokens = atom_of(old), atom_of(new - old)
                if isinstance(cache, Variable) and isinstance(tokens, Variable) and cache != tokens:
                    growth[cache.name] = tokens.name
                elif isinstance(cache, Variable) and new - old == 1:  # It takes single tokens.
                    growth[cache.name] = ""
        is_one = len({*growth.values()}) == 1 and {*growth.values()} <= {"", *flow.signature.dims}
        return cls(flow, min(growth.values()), [*growth]) if is_one else None

    def settings(
        self, chosen: Mapping[str, Setting], joint: Collection[str]
    ) -> Iterator[tuple[str, Setting]]:
        """`chosen` are the user's, and `joint` the dims that `buckets=` names."""

        def given(size: Size) -> list[str]:
            return [n for n in self._dims_of(size) if n in chosen or n in joint]

        step = dim(self._tokens) if self._tokens else 1
        # The maximum of axis 0 is that of the batch.
        maxima = [each for each in chosen.values() if each.role == "maximum" and each.key != 0]
        constants = self._constant_dims()
        if self._tokens and not given(step):
            yield self._tokens, _default(Adaptive(), "tokens")
        for name in given(step):
            if name in chosen and (own := chosen[name]).role == "maximum" and self._tokens:
                # An encoder's output may be far longer than its decoder's table of positions.
                most = self._within(self._tokens, own) if constants else _size(own)
                yield name, replace(own, buckets=Fixed(tuple(sorted({1, most}))))
        # The maximum that the tokens have is the context, whatever other axes have.
        maximum = next((chosen[n] for n in given(step) if chosen.get(n) in maxima), None)
        maximum = maximum or max(maxima, key=_size, default=None)
        for cache in self._caches:
            contexts = given(dim(cache) + step)
            loose = [n for n in self._flow.loose_contexts if n not in joint]
            listed = [chosen[n] for n in loose if n in chosen]
            if not all(isinstance(each.buckets, Fixed) for each in listed):
                continue
            if not (listed and given(dim(cache))):
                formula = Follows(f"'{cache}' + '{self._tokens}'")
                yield from ((name, _default(formula)) for name in loose)
            if given(dim(cache)) or {*contexts} - {*loose}:
                continue  # It has its own sizes, or gets those of the context.
            if source := next(iter(listed), maximum):
                sizes = source.buckets if listed else Fixed((self._within(cache, source),))
                yield cache, replace(source, buckets=sizes)
            elif self._takes_any_bucket(cache):
                first = min(_FIRST_CONTEXT, self._limits.get(cache, _FIRST_CONTEXT))
                yield cache, _default(Fixed((first,)), "first")
        for name in constants if maximum else ():
            if maximum and not given(dim(name)):
                yield name, _default(maximum.buckets, "first")

    def _dims_of(self, size: Size) -> list[str]:
        return [name for name in self._flow.signature.dims if self._flow.sizes[name] == size]

    def _within(self, name: str, setting: Setting) -> int:
        return min(_size(setting), self._limits.get(name, LARGEST_SIZE))

    def _constant_dims(self) -> list[str]:
        """The dims, other than the batch, of the state that no step changes."""
        flow = self._flow
        axes = [(each.name, axis, flow.sizes[name]) for each, axis, name in flow.signature.axes()]
        shared = all_dims(size for name, axis, size in axes if name in flow.state or not axis)
        own = all_dims(size for name, _, size in axes if name in flow.pairs)
        return sorted(own - shared)

    def _takes_any_bucket(self, cache: str) -> bool:
        """Whether no requirement stands in the way of a rung of the open ladder."""
        for each in self._flow.requirements:
            if cache in (dims := all_dims([each.condition])) and not each.real_only:
                for size in (_FIRST_CONTEXT, 3 << 20):
                    if not Point(dict.fromkeys(dims, 1) | {cache: size})(each.condition):
                        return False
        return True


def _size(maximum: Setting) -> int:
    assert isinstance(maximum.buckets, Fixed)
    return maximum.buckets.sizes[-1]


def _default(buckets: Buckets, role: Role = "") -> Setting:
    return Setting("", buckets, SettingSource.DEFAULT, _WHERE, optional=True, role=role)
