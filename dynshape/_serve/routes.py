"""A route is the way that requests of one shape are served. It is built once, and routes nest."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dynshape._errors import ProviderError
from dynshape._runtime import Slot

Feeds = Mapping[str, Any]


class Route(Protocol):
    def run(self, names: list[str], feeds: Feeds, options: Any, /) -> list[Any]:
        """The outputs of these names, at real size. `options` are onnxruntime's RunOptions."""

    def graphs(self) -> Iterable[Slot]:
        """The static graphs that it needs, as far as they are known before it runs."""


def is_ready(route: Route) -> bool:
    """Whether a run would wait for no compile. One that has failed is not waited for."""
    return all(slot.compiled or slot.failure for slot in route.graphs())


@dataclass(frozen=True, slots=True)
class WhenReady:
    """`route` once its graphs are loaded. Until then `meanwhile` may offer another."""

    route: Route
    meanwhile: Callable[[], Route | None]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        return self._now().run(names, feeds, options)

    def graphs(self) -> Iterable[Slot]:
        return self._now().graphs()

    def _now(self) -> Route:
        return self.route if is_ready(self.route) else self.meanwhile() or self.route


@dataclass(frozen=True, slots=True)
class UnlessRefused:
    """`route`, unless onnxruntime's inference of shapes refuses one of its graphs.

    That is stricter than the kernels, which alone judge the sizes of a dynamic graph.
    """

    route: Route
    instead: Callable[[], Route]

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        try:
            return self.route.run(names, feeds, options)
        except ProviderError as error:
            if "[ShapeInferenceError]" not in str(error):
                raise
        return self.instead().run(names, feeds, options)

    def graphs(self) -> Iterable[Slot]:
        return self.route.graphs()
