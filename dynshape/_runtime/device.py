"""A provider's own memory, and arrays that stay there."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from dynshape._errors import logger
from dynshape._runtime import probes
from dynshape._runtime.ort import LOAD_ERRORS, TURN, FreedInTurn, native
from dynshape._runtime.providers.choice import Provider
from dynshape._runtime.values import dtype_of, to_ort_value
from dynshape._signals import unless_signalled

log = logger(__name__)

Shape = tuple[int, ...]
Corner = tuple[slice, ...]

# Any other type might send the graphs below to the CPU, and the whole array with them.
_KEPT_TYPES = ("float16", "float32")
_INDEXED_BY = {"ScatterND": ["indices"], "Slice": ["starts", "ends"]}


class _BoundRunError(native.Fail, RuntimeError):  # type: ignore[misc]
    """Replaces the bare RuntimeError of a failed run with a binding, so `RUN_ERRORS` has it."""


class Device:
    """A provider's memory. `open_plain` makes a session that computes there, at any shape."""

    def __init__(
        self, provider: Provider, open_plain: Callable[[bytes], Any], exclusive: bool
    ) -> None:
        assert provider.spec.memory
        self.exclusive = exclusive
        self.turn: AbstractContextManager[Any] = TURN if exclusive else nullcontext()
        self.in_place = provider.spec.runs_in_place
        self._open = open_plain
        self._is_plugin = bool(provider.devices)
        self._place: dict[str, Any] = (
            {"memory_info": provider.devices[0].memory_info(native.OrtDeviceMemoryType.DEFAULT)}
            if provider.devices
            else {"device_type": provider.spec.memory, "device_id": provider.device_id}
        )
        self._sessions: dict[tuple[str, str], Any] = {}
        self._keeps: dict[str, bool] = {}

    def zeros(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        """An array of zeros on the device, or on the host if the device cannot keep it."""
        if not (shape and all(shape) and self._can_keep(dtype)):
            return np.zeros(shape, dtype)
        return DeviceArray(self, shape, dtype)

    def allocate(self, shape: Shape, dtype: np.dtype[Any]) -> Any:
        return onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, dtype.type, **self._place)

    def upload(self, array: NDArray[Any], value: Any) -> None:
        if self._is_plugin:
            onnxruntime.copy_tensors([to_ort_value(array)], [value])
        else:
            value.update_inplace(np.require(array, requirements="C"))

    def download(self, value: Any) -> NDArray[Any]:
        array = np.empty(value.shape(), dtype_of(value))
        if self._is_plugin:
            onnxruntime.copy_tensors([value], [to_ort_value(array)])
        else:
            array[...] = value.numpy()
        return array

    def apply(self, op: str, dtype: np.dtype[Any], feeds: Mapping[str, Any], to: Any = None) -> Any:
        """Run one operator. The result goes `to` that value, or else comes back as an array."""
        if (op, dtype.name) not in self._sessions:
            kinds = {name: np.int64 if name in _INDEXED_BY[op] else dtype for name in feeds}
            self._sessions[op, dtype.name] = self._open(probes.one_node(op, kinds))
        session = self._sessions[op, dtype.name]
        if to is None:
            return session._sess.run(["result"], dict(feeds), None)[0]
        binding, _held = bind(session, feeds, {"result": to})
        return run_bound(session, binding, None)

    def _can_keep(self, dtype: np.dtype[Any]) -> bool:
        """Whether arrays of a type can stay on the device. Builds differ, so it is tried once."""
        if dtype.name not in self._keeps:
            self._keeps[dtype.name] = dtype.name in _KEPT_TYPES and self._round_trip(dtype)
        return self._keeps[dtype.name]

    def _round_trip(self, dtype: np.dtype[Any]) -> bool:
        try:
            array = DeviceArray(self, (3, 4), dtype)
            array[1:2, :] = 1
            return bool(array[:2, :1].tolist() == [[0], [1]])
        except unless_signalled(*LOAD_ERRORS) as error:
            log.warning("State of type %s stays in host memory: %s", dtype, error)
            return False


class DeviceArray(FreedInTurn):
    """An array on a device, at first zeros. Reading or writing a corner moves only its bytes."""

    def __init__(self, device: Device, shape: Shape, dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.exclusive = shape, dtype, device.exclusive
        self._device = device
        with device.turn:
            self.value = device.allocate(shape, dtype)
            device.upload(np.zeros(shape, dtype), self.value)

    def __getitem__(self, corner: Corner) -> NDArray[Any]:
        if not all(spans := self._spans(corner)):
            return np.zeros([*map(len, spans)], self.dtype)
        result: NDArray[Any] = self._slice(spans)
        return result

    def __setitem__(self, corner: Corner, values: Any) -> None:
        device, spans = self._device, self._spans(corner)
        updates = np.full([*map(len, spans)], values, self.dtype)
        partial = [axis for axis, span in enumerate(spans) if len(span) < self.shape[axis]]
        with device.turn:
            if not partial:
                device.upload(updates, self.value)
            elif updates.size:
                grid = np.meshgrid(*spans[: partial[-1] + 1], indexing="ij")
                indices = np.stack(grid, -1, dtype=np.int64)
                result = self.value if device.in_place else device.allocate(self.shape, self.dtype)
                feeds = {"data": self.value, "indices": indices, "updates": updates}
                device.apply("ScatterND", self.dtype, feeds, result)
                self.value = result

    def part(self, corner: Corner) -> Any:
        """A copy of some of it, which stays on the device."""
        spans = self._spans(corner)
        part = object.__new__(DeviceArray)
        vars(part).update(vars(self), shape=tuple(map(len, spans)))
        with self._device.turn:
            part.value = self._device.allocate(part.shape, self.dtype)
        self._slice(spans, part.value)
        return part

    def copy_to(self, value: Any) -> None:
        self._slice(self._spans(()), value)

    def _slice(self, spans: list[range], to: Any = None) -> Any:
        starts, ends = np.array([(span.start, span.stop) for span in spans], np.int64).T.copy()
        with self._device.turn:
            feeds = {"data": self.value, "starts": starts, "ends": ends}
            return self._device.apply("Slice", self.dtype, feeds, to)

    def _spans(self, corner: Corner) -> list[range]:
        parts = (*corner, *[slice(None)] * (len(self.shape) - len(corner)))
        return [range(size)[part] for size, part in zip(self.shape, parts, strict=True)]


def bind(session: Any, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> tuple[Any, Any]:
    """A binding, and the values that must outlive it. An output of None goes to the host."""
    held = {name: _as_value(each) for name, each in inputs.items()}
    binding = native.SessionIOBinding(session._sess)
    for name, value in held.items():
        binding.bind_ortvalue_input(name, value._ortvalue)
    for name, each in outputs.items():
        if each is None:
            binding.bind_output(name, onnxruntime.OrtDevice.make("cpu", 0)._get_c_device())
        else:
            binding.bind_ortvalue_output(name, _as_value(each)._ortvalue)
    return binding, held


def run_bound(session: Any, binding: Any, options: Any) -> None:
    binding.synchronize_inputs()
    try:
        session._sess.run_with_iobinding(binding, options)
    except unless_signalled(RuntimeError) as error:
        raise _BoundRunError(str(error)) from None
    binding.synchronize_outputs()


def _as_value(each: Any) -> Any:
    if isinstance(each, DeviceArray):
        return each.value
    return each if isinstance(each, onnxruntime.OrtValue) else to_ort_value(each)
