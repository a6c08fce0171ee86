"""Putting dynshape around a session that exists."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dynshape._config.policy import Policy
from dynshape._config.settings import Environment
from dynshape._errors import ConfigError
from dynshape._session.session import InferenceSession, session_on


def wrap(
    session: Any, *, axes: Mapping[str, str] | None = None, **keywords: Any
) -> InferenceSession:
    """An `InferenceSession` with the model, providers and options of an onnxruntime session.

    It takes the same keywords. A session that is already static is reused as it is, with no
    compile: pass `padding="plain"`, and name in `axes` each axis that a request may shorten.

    >>> session = dynshape.wrap(onnxruntime.InferenceSession("centre.onnx"), dims={"length": 8})
    >>> session.run(None, {"x": np.float32([[1, 3]])})[0].tolist()
    [[-1.0, 1.0]]
    """
    # These need the onnx package, which `import dynshape` does not.
    from dynshape._model import load_model
    from dynshape._runtime.compiling import adopt
    from dynshape._session.static import StaticSource

    if isinstance(session, InferenceSession):
        raise ConfigError("This is a dynshape session already. Wrap onnxruntime's own.")
    adopted = adopt(session)
    static = all(isinstance(size, int) for each in session.get_inputs() for size in each.shape)
    if axes is None and static:
        environment = Environment.read()
        named = (*environment.padded_inputs, *environment.padded_outputs)
        axes = dict.fromkeys(named, "sequence") if environment.padded_inputs else None
    if axes is None:
        arguments = adopted.sess_options, adopted.providers, adopted.provider_options
        return InferenceSession(adopted.source, *arguments, **keywords)
    if not isinstance(axes, Mapping):
        raise ConfigError(
            f"axes maps 'tensor:axis' to a name, such as {{'x:1': 'seq'}}; got {axes!r}."
        )
    if extra := {
        name
        for name in keywords.keys() - {"padding", "pad_values", "overflow"}
        if keywords[name] is not None
    }:
        raise ConfigError(
            f"A static session has one shape and compiles nothing: leave out {min(extra)}."
        )
    overflow, pad_values = keywords.get("overflow", "error"), keywords.get("pad_values") or {}
    if keywords.get("padding") != "plain" or overflow == "grow":
        raise ConfigError(
            "A static session cannot be analysed, repaired or grown, so its padding may change its "
            "answers. Pass padding='plain' to accept that, or wrap the dynamic model."
        )
    policy = replace(Policy((), "plain", overflow, pad_values), overflow="error")
    model = load_model(adopted.source)
    model.close()
    wrapped = session_on(StaticSource(session, adopted.run, model.proto, axes), policy)
    wrapped.warmup(run=False)
    return wrapped
