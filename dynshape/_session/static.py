"""The source of a wrapped session that is already static: a plan of one graph, made by hand."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
from onnx import ModelProto

from dynshape._compile.passes.signature import interface_of, signature_of
from dynshape._errors import ConfigError, ShapeError
from dynshape._plan import Case, Plan, Port, Signature, Stage
from dynshape._plan.buckets import Ladder, Maximum
from dynshape._runtime import Compiled, Job, Run
from dynshape._sizes import dim


class _StaticCase(Case):
    def overflow(self, name: str, size: int, why: str = "") -> ShapeError:
        return ShapeError(
            f"{name} is {size}, and this static session holds {self.maxima[name].size}. "
            "Shorten the request, or wrap a session with a larger shape."
        )


class StaticSource:
    """`axes` names, as `tensor:axis`, each input and output axis that a request may shorten."""

    extend = examiner = None
    allows_cpu = keeps_graphs = False
    threads = 1
    keeps_memory = True

    def __init__(self, session: Any, run: Run, proto: ModelProto, axes: Mapping[str, str]) -> None:
        self._compiled = Compiled(run, True, 0.0, {}, session)
        self.interface = interface_of(proto, session)
        self.providers = session.get_providers()
        self.provider_options = session.get_provider_options()
        self.session_options = session.get_session_options()
        self._shapes = {x.name: x.shape for x in (*session.get_inputs(), *session.get_outputs())}
        self._names: dict[tuple[str, int], str] = {}
        self._bucket: dict[str, int] = {}
        for key, name in axes.items():
            self._name_axis(key, name)
        declared = signature_of(proto.graph)
        inputs = {
            n: replace(x, shape=x.shape and self._dims(n)) for n, x in declared.inputs.items()
        }
        signature = replace(declared, inputs=inputs)
        if unfed := self._bucket.keys() - signature.dims:
            raise ConfigError(
                f"axes: no input has an axis named {min(unfed)!r}, so it has no size."
            )
        self.plan = self._plan(signature, tuple(value.name for value in proto.graph.output))

    def job(self, key: str, label: str, bucket: Mapping[str, int]) -> Job:
        return Job(label, key, _has_no_graph, key, bucket)

    def compile(self, job: Job) -> Compiled:
        return self._compiled

    def warn_of_cpu_nodes(self, job: Job, compiled: Compiled) -> None:
        """Does nothing, since whoever made the session chose its providers."""

    def stored(self, key: str) -> list[tuple[Mapping[str, int], float]]:
        return []

    def is_stored(self, job: Job) -> bool:
        return False

    def on_cpu(self, key: str) -> None:
        """Returns None, since there is no dynamic model."""

    def adapted(self, options: Any) -> None:
        """Returns None, since the wrapped session applies any adapters itself."""

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
        return np.zeros(shape, dtype)

    def link(self, jobs: list[Job]) -> NoReturn:
        raise ConfigError("A wrapped static session has one graph, so there is nothing to link.")

    def configuration(self) -> NoReturn:
        raise ConfigError("A wrapped static session cannot be pickled. Wrap one in each process.")

    def close(self) -> None:
        """Does nothing, since the session belongs to whoever wrapped it."""

    def _plan(self, signature: Signature, output_names: tuple[str, ...]) -> Plan:
        inputs = {
            name: Port() if x.shape is None else self._port(name, x.dtype)
            for name, x in signature.inputs.items()
        }
        inputs |= dict.fromkeys(signature.overridable, Port())
        outputs = {name: self._port(name, None) for name in output_names}
        case = _StaticCase(
            signature,
            {name: dim(name) for name in self._bucket},
            (),
            key="static",
            outputs=outputs,
            stages=[Stage("static", True, inputs, outputs, dims=tuple(self._bucket))],
            ladders={name: Ladder((size,), False) for name, size in self._bucket.items()},
            maxima={name: Maximum(size, "axes") for name, size in self._bucket.items()},
        )
        return Plan(signature, output_names, [case])

    def _port(self, tensor: str, dtype: np.dtype[Any] | None) -> Port:
        """The port of a tensor.

        An axis of unknown size gets the largest index, so it is kept whole.
        """
        shape = [size if isinstance(size, int) else sys.maxsize for size in self._shapes[tensor]]
        named = (self._names.get((tensor, axis)) for axis in range(len(shape)))
        return Port(
            dtype, tuple(dim(n) if n else size for n, size in zip(named, shape, strict=True))
        )

    def _name_axis(self, key: str, name: str) -> None:
        tensor, _, axis = str(key).rpartition(":")
        shape = self._shapes.get(tensor, ())
        if not axis.isdecimal() or int(axis) >= len(shape) or not isinstance(name, str):
            raise ConfigError(
                f"axes: {key!r}: {name!r} is not 'tensor:axis': 'name'. The model's inputs and "
                f"outputs are {self._shapes}."
            )
        size = shape[int(axis)]
        if not isinstance(size, int) or self._bucket.setdefault(name, size) != size:
            raise ConfigError(
                f"axes: {key!r} has the size {size!r}. The axes named {name!r} must all have one "
                "fixed size."
            )
        self._names[tensor, int(axis)] = name

    def _dims(self, tensor: str) -> tuple[int | str, ...]:
        if not all(isinstance(size, int) for size in self._shapes[tensor]):
            raise ConfigError(f"axes is for static sessions, and {tensor} is dynamic. Use dims.")
        return tuple(self._names.get((tensor, i), n) for i, n in enumerate(self._shapes[tensor]))


def _has_no_graph() -> NoReturn:
    raise ConfigError("A wrapped static session has only compiled code.")
