"""Requests to a model with overridable initializers, which LoRA adapters may replace."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from dynshape._compile.passes import Signature
from dynshape._runtime import Slot
from dynshape._runtime.compiling import lora
from dynshape._serve.cpu import CpuSessions
from dynshape._serve.feeds import checked
from dynshape._serve.router import Routing
from dynshape._serve.routes import Feeds, Route


class WithAdapters:
    """An adapter's weights are fed as overrides, so they are padded like any other input."""

    def __init__(
        self, route: Route, routing: Routing, signature: Signature, cpu: CpuSessions
    ) -> None:
        self._route, self._routing, self._signature = route, routing, signature
        tensors = {name: x for name, x in signature.overridable.items() if x.dtype is not None}
        kinds = {name: x.type.tensor_type.elem_type for name, x in tensors.items()}
        self._names, self._echo = list(kinds), cpu.of("adapters", partial(lora.echo_model, kinds))
        self._adapted: dict[tuple[Any, ...], Route] = {}

    def run(self, names: list[str], feeds: Feeds, options: Any) -> list[Any]:
        echoed = () if options is None else self._echo(self._names, {}, options)
        if not (
            weights := {n: x for n, x in zip(self._names, echoed, strict=False) if lora.is_set(x)}
        ):
            return self._route.run(names, feeds, options)
        feeds, shapes = checked(self._signature, {**feeds, **weights})
        if (key := tuple(shapes.items())) not in self._adapted:
            self._adapted[key] = self._routing.route(feeds, shapes)
        return self._adapted[key].run(names, feeds, lora.without_adapters(options))

    def graphs(self) -> Iterable[Slot]:
        return self._route.graphs()
