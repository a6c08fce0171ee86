"""onnxruntime's I/O binding, at real sizes.

A request must be placed in its bucket, so what is bound is copied, through host memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dynshape._errors import ConfigError, ShapeError
from dynshape._runtime import memory, onnxruntime_module
from dynshape._runtime.values import dtype_of
from dynshape._serve.feeds import FeedError

_Theirs: Any = onnxruntime_module().IOBinding
_OrtValue: Any = onnxruntime_module().OrtValue


class _Anywhere(NamedTuple):
    """An output that gets new memory on this device in each run."""

    device_type: str
    device_id: int


class IOBinding(_Theirs):  # type: ignore[misc]
    """Has the methods of onnxruntime's. Inputs are read when the session runs."""

    def __init__(self, session: Any) -> None:
        inputs = (*session.get_inputs(), *session.get_overridable_initializers())
        self._input_names = [each.name for each in inputs]
        self._inputs: dict[str, Any] = {}
        self._outputs: dict[str, Any] = {}
        self._results: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise FeedError(f"Invalid input name: {name}. The inputs are {self._input_names}.")
        self._inputs[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, _checked(name, ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        value = memory.value_at(device_type, device_id, element_type, shape, buffer_ptr)
        self.bind_ortvalue_input(name, value)

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._outputs[name] = self._results[name] = _checked(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        if buffer_ptr is None:
            self._outputs[name] = _Anywhere(device_type, device_id)
            self._results.pop(name, None)
        elif element_type is None or shape is None:
            raise ConfigError(f"The buffer for {name} needs its element_type and its shape.")
        else:
            value = memory.value_at(device_type, device_id, element_type, shape, buffer_ptr)
            self.bind_ortvalue_output(name, value)

    def get_outputs(self) -> list[Any]:
        """In the order in which they were bound."""
        if missing := [name for name in self._outputs if name not in self._results]:
            raise ConfigError(f"{missing[0]} has no value yet. Call run_with_iobinding first.")
        return [self._results[name] for name in self._outputs]

    def get_outputs_as_ortvaluevector(self) -> Any:
        return memory.value_vector(self.get_outputs())

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [memory.read(value).copy() for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._results.clear()

    def synchronize_inputs(self) -> None:
        """Does nothing: every copy is over when its call returns."""

    def synchronize_outputs(self) -> None:
        """Does nothing: every copy is over when its call returns."""


def run_bound(run: Callable[..., list[Any]], binding: Any, options: Any) -> None:
    """No output is written unless all of them fit."""
    if not isinstance(binding, IOBinding):
        raise ConfigError("This binding is another session's. Make one with session.io_binding().")
    if not (outputs := binding._outputs):
        raise ConfigError("No output is bound. Call bind_output for each one that you want.")
    feeds = {
        name: memory.read(x) if isinstance(x, _OrtValue) else x
        for name, x in binding._inputs.items()
    }
    results = dict(zip(outputs, run(list(outputs), feeds, options), strict=True))
    for name, place in outputs.items():
        if not isinstance(place, _Anywhere):
            _check_fit(name, results[name], place)
    for name, place in outputs.items():
        if isinstance(place, _Anywhere):
            binding._results[name] = memory.value_on(*place, results[name])
        else:
            memory.write(results[name], place)


def _checked(name: str, value: Any) -> Any:
    if not isinstance(value, _OrtValue) or not value.is_tensor():
        raise ConfigError(f"{name} must be bound to an OrtValue of a dense tensor, not {value!r}.")
    return value


def _check_fit(name: str, result: Any, buffer: Any) -> None:
    shape, dtype = tuple(buffer.shape()), dtype_of(buffer)
    if (result.shape, result.dtype) != (shape, dtype):
        raise ShapeError(
            f"{name} is {result.dtype}{list(result.shape)} for this request, but its buffer is "
            f"{dtype}{list(shape)}. Bind one of the real size, or bind the output without a buffer."
        )
