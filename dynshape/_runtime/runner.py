"""Running a bucket's session on feeds that may lie on its device."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnxruntime

from dynshape._runtime.device import DeviceArray, Shape, bind, run_bound
from dynshape._runtime.ort import LOAD_ERRORS, TURN, FreedInTurn, quietly, run_of
from dynshape._runtime.values import DTYPES, to_numpy
from dynshape._signals import ignoring
from dynshape._trials import positive_inputs

Layouts = dict[str, tuple[Shape, np.dtype[Any]]]


class Runner(FreedInTurn):
    """With `vector_scalars`, the graph takes each scalar input as a vector of one element."""

    def __init__(self, session: Any, exclusive: bool, vector_scalars: bool) -> None:
        self.session, self.exclusive = session, exclusive
        self.run_on_host_feeds = run_of(session)
        inputs = session.get_inputs() if vector_scalars else []
        self.vectors = [each.name for each in inputs if each.shape == [1]]
        self._turn: AbstractContextManager[Any] = TURN if exclusive else nullcontext()

    def run(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        if self.vectors:
            feeds = feeds | {n: np.reshape(feeds[n], 1) for n in self.vectors if n in feeds}
        with self._turn:
            feeds = {n: x.value if isinstance(x, DeviceArray) else x for n, x in feeds.items()}
            return self.run_on_host_feeds(names, feeds, options)

    def run_once(self) -> None:
        """On made-up inputs, which the graph may well reject."""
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


def layouts(values: list[Any]) -> Layouts | None:
    """Of a session's inputs or outputs, if all are numeric tensors of a fixed, nonzero size."""
    found = {}
    for each in values:
        dtype = DTYPES.get(each.type, np.dtype(object))
        if dtype.kind not in "biuf" or not all(isinstance(n, int) and n for n in each.shape):
            return None
        found[each.name] = tuple(each.shape), dtype
    return found
