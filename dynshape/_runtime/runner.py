"""Running a bucket's session on feeds that may lie on its device."""

import json
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

from dynshape._runtime.device import DeviceArray, Shape, bind, run_bound
from dynshape._runtime.job import Run
from dynshape._runtime.ort import LOAD_ERRORS, TURN, FreedInTurn, quietly, run_of
from dynshape._runtime.providers.spec import ProviderSpec
from dynshape._runtime.values import dtype_for, to_numpy
from dynshape._signals import ignoring
from dynshape._trials import positive_inputs

Layouts = dict[str, tuple[Shape, np.dtype[Any]]]

SCALAR_OUTPUTS = "dynshape.scalar_outputs"  # A key of a static graph's metadata.


class Runner(FreedInTurn):
    """Runs a session, and undoes what `compiling/fitting.py` did to its inputs and outputs."""

    def __init__(self, session: Any, exclusive: bool, spec: ProviderSpec) -> None:
        self.session, self.exclusive = session, exclusive
        self.run_on_host_feeds = run_of(session)
        if spec.refuses_echoes:
            outputs = {each.name for each in session.get_outputs()}
            self.run_on_host_feeds = partial(_run_and_echo, self.run_on_host_feeds, outputs)
        inputs = session.get_inputs() if spec.vector_scalars else []
        metadata = session.get_modelmeta().custom_metadata_map if spec.widens_scalars else {}
        self._vectors = [each.name for each in inputs if each.shape == [1]]
        self._scalars = frozenset(json.loads(metadata.get(SCALAR_OUTPUTS, "[]")))
        self.reshapes = bool(self._vectors or self._scalars)
        self._turn: AbstractContextManager[Any] = TURN if exclusive else nullcontext()

    def run(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        if self._vectors:
            feeds = feeds | {n: np.reshape(feeds[n], 1) for n in self._vectors if n in feeds}
        with self._turn:
            feeds = {n: x.value if isinstance(x, DeviceArray) else x for n, x in feeds.items()}
            results = self.run_on_host_feeds(names, feeds, options)
        if not self._scalars:
            return results
        return [
            x.reshape(()) if n in self._scalars else x for n, x in zip(names, results, strict=True)
        ]

    def run_once(self) -> None:
        """Run on made-up inputs, for a provider that compiles then. The graph may reject them."""
        if inputs := layouts(self.session.get_inputs()):
            with ignoring(*LOAD_ERRORS):
                names = [each.name for each in self.session.get_outputs()]
                self.run(names, positive_inputs(inputs), quietly())

    def run_in_place(
        self, names: list[str], feeds: dict[str, Any], options: Any, written: Mapping[str, str]
    ) -> list[Any]:
        """Returns `names`. Each output of `written` goes into the memory of its input."""
        outputs = dict.fromkeys(names) | {name: feeds[source] for name, source in written.items()}
        with self._turn:
            binding, _held = bind(self.session, feeds, outputs)
            run_bound(self.session, binding, options)
            values = binding.get_outputs()
            results = {
                name: to_numpy(onnxruntime.OrtValue(values[index])).copy()
                for index, name in enumerate(outputs)
                if name in names
            }
            del binding, values  # They may hold the device's memory.
        return [results[name] for name in names]


def _run_and_echo(
    run: Run, outputs: set[str], names: list[str], feeds: dict[str, Any], options: Any
) -> list[Any]:
    if outputs.issuperset(names):
        return run(names, feeds, options)
    made = [name for name in names if name in outputs]
    results = dict(zip(made, run(made, feeds, options), strict=True)) if made else {}
    return [results[name] if name in outputs else copy(feeds[name]) for name in names]


def layouts(values: list[Any]) -> Layouts | None:
    """The shapes and types of these values, if all are numeric, of a fixed size, and not empty."""
    found = {}
    for each in values:
        if (dtype := dtype_for(each.type)) is None:
            return None
        if dtype.kind not in "biuf" or not all(isinstance(n, int) and n for n in each.shape):
            return None
        found[each.name] = tuple(each.shape), dtype
    return found
