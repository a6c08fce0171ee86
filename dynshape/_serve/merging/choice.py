"""Which merged graph serves a run, when the best one for it is not loaded yet."""

from collections import defaultdict
from collections.abc import Callable

from dynshape._compile.passes import Static
from dynshape._compile.passes.merging import Merged
from dynshape._plan import Plan
from dynshape._plan.adaptive import MOST_LOADED
from dynshape._plan.packing import Bucket
from dynshape._runtime import Compiled, Slot
from dynshape._serve.resources import Resources


class MergedGraphs:
    """A bucket that the settings list is compiled when it is first wanted.

    Along adaptive dims, a loaded graph stands in until the time that this has lost would have paid
    for a compile, which then happens in the background.
    """

    def __init__(self, resources: Resources, plan: Plan, merged: Merged, waits: bool) -> None:
        self._graphs, self._background = resources.graphs, resources.background
        self._plan, self._stage, self._waits = plan, merged.stage, waits
        fed = {name: value.tensor for name, value in merged.inputs.items()}
        self.static = Static(merged.program, fed, merged.program.outputs, (), ())
        dims = plan.dims(merged.stage)
        self._listed = [name for name in dims if name not in plan.adaptive]
        self._is_adaptive = len(self._listed) < len(dims)
        self._work = plan.work(merged.stage)
        self._slots: dict[Bucket, Slot] = {}
        self._lost: dict[Bucket, float] = defaultdict(float)  # Seconds, for want of each graph.

    def slot(self, bucket: Bucket) -> Slot:
        if bucket not in self._slots:
            self._slots[bucket] = self._graphs.slot(
                self._plan, self._stage, bucket.sizes, self.static
            )
        return self._slots[bucket]

    def choose(self, best: Bucket, holds: Callable[[Bucket], bool]) -> Bucket | None:
        """None if the requests are not to wait for a compile, and no loaded graph holds them."""
        slot = self.slot(best)
        if slot.compiled or slot.failure:
            return best
        hurried = self._background.warming or not self._waits
        usable = [
            bucket
            for bucket in self._loaded()
            if (hurried or self._differs_only_adaptively(bucket, best)) and holds(bucket)
        ]
        if not self._waits and not (usable and self._differs_only_adaptively(usable[0], best)):
            self._background.load(slot)
        stand_in = min(usable, key=lambda each: self._work(each.sizes) / each.rows, default=None)
        return stand_in or (best if self._waits else None)

    def load(self, bucket: Bucket) -> Compiled:
        slot = self.slot(bucket)
        if not slot.compiled and self._is_full():
            self._graphs.drop(min(map(self.slot, self._loaded()), key=lambda each: each.used))
        slot.used = next(self._graphs.clock)
        return slot.compiled or self._graphs.load(slot)

    def stood_in(self, used: Bucket, runs: int, best: Bucket, seconds: float) -> None:
        """`runs` of one graph took this long, in place of one run of another."""
        saving = 1 - self._work(best.sizes) / (runs * self._work(used.sizes))
        self._lost[best] += seconds * max(saving, 0)
        price = self.slot(used).seconds / max(self.slot(used).compiles, 1)
        if self._lost[best] > price and not self._is_full():
            self._lost[best] = 0
            self._background.load(self.slot(best))

    def _differs_only_adaptively(self, bucket: Bucket, best: Bucket) -> bool:
        return all(bucket.sizes[name] == best.sizes[name] for name in self._listed)

    def _loaded(self) -> list[Bucket]:
        return [bucket for bucket, slot in list(self._slots.items()) if slot.compiled]

    def _is_full(self) -> bool:
        return self._is_adaptive and len(self._loaded()) >= (self._graphs.max_loaded or MOST_LOADED)
