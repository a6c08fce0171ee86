"""Graph capture: the provider records a run's work once, with its addresses, and replays it.

So a bucket binds one set of device buffers for good, and each request is copied through them.
"""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from dynshape._runtime.device import Device, DeviceArray, bind, run_bound
from dynshape._runtime.ort import LOAD_ERRORS, TURN, FreedInTurn, quietly
from dynshape._runtime.runner import Layouts, layouts
from dynshape._signals import unless_signalled
from dynshape._trials import positive_inputs, zero_inputs


class CannotCapture(Exception):
    """Says why a replay might not give what a run gives."""


class Captured(FreedInTurn):
    """A session whose run is captured at once, and replayed for each request.

    `one_thread` is for providers that would record again on each thread.
    """

    exclusive = True

    def __init__(self, session: Any, device: Device, one_thread: bool) -> None:
        self._session, self._device = session, device
        self._thread = ThreadPoolExecutor(1, "dynshape-capture") if one_thread else None
        inputs, outputs = layouts(session.get_inputs()), layouts(session.get_outputs())
        if inputs is None or outputs is None:
            raise CannotCapture("an input or output is no numeric tensor of a fixed, nonzero size")
        if inputs.keys() & outputs.keys():
            raise CannotCapture("an input is also an output")
        # A replay runs nothing on the host, so what is read there would keep its first value.
        for name, place in zip(inputs, session.get_input_memory_infos(), strict=True):
            if place.name == "Cpu":
                raise CannotCapture(f"its input {name!r} is not read on the device")
        with TURN:
            try:
                self._inputs = {name: device.allocate(*each) for name, each in inputs.items()}
                self._outputs = {name: device.allocate(*each) for name, each in outputs.items()}
                self._binding, _ = bind(session, self._inputs, self._outputs)
                self._record_and_check(inputs)
            except unless_signalled(*LOAD_ERRORS) as error:
                raise CannotCapture(f"a trial run failed: {error}") from error

    def run(self, names: list[str], feeds: dict[str, Any], options: Any) -> list[Any]:
        with TURN:
            for name, value in self._inputs.items():
                if isinstance(given := feeds[name], DeviceArray):
                    given.copy_to(value)
                else:
                    self._device.upload(given, value)
            if self._thread:
                self._thread.submit(run_bound, self._session, self._binding, options).result()
            else:
                run_bound(self._session, self._binding, options)
            return [self._device.download(self._outputs[name]) for name in names]

    def _record_and_check(self, inputs: Layouts) -> None:
        """Compare replays with plain runs, since providers silently leave steps out of a recording.

        A copy that is left out shows in the first replay. If scratch memory is no longer cleared,
        that shows in a later one.
        """
        names, uncaptured = [*self._outputs], quietly()
        uncaptured.add_run_config_entry("gpu_graph_id", "-1")
        trials = [zero_inputs(inputs), positive_inputs(inputs)]
        expected = [self.run(names, feeds, uncaptured) for feeds in trials]
        for index in (0, 1, 1, 0):  # The first records.
            results = self.run(names, trials[index], quietly())
            for name, a, b in zip(names, expected[index], results, strict=True):
                if not np.allclose(a, b, rtol=1e-3 if a.dtype.kind == "f" else 0, equal_nan=True):
                    raise CannotCapture(f"a replay gets {name!r} wrong")
