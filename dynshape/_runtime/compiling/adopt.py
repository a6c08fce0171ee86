"""What an existing onnxruntime session was made from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynshape._errors import ConfigError
from dynshape._runtime.job import Run
from dynshape._runtime.ort import onnxruntime_module, run_of
from dynshape._runtime.providers import installation
from dynshape._runtime.providers.choice import Unreported, spec_of


@dataclass(frozen=True)
class Adopted:
    """The arguments that would make the session again, and its own `run`."""

    source: str | bytes
    sess_options: Any
    providers: list[str]
    provider_options: list[dict[str, str]]
    run: Run


def adopt(session: Any) -> Adopted:
    if not isinstance(session, onnxruntime_module().InferenceSession):
        raise ConfigError(
            f"wrap takes an onnxruntime.InferenceSession, not {type(session).__name__}. "
            "For a path or bytes, use dynshape.InferenceSession."
        )
    path, data = session._model_path, session._model_bytes
    if not path and not data:
        raise ConfigError("This session does not know its model file, so it cannot be wrapped.")
    reported = session.get_provider_options()
    providers = session.get_providers()
    return Adopted(
        source=str(Path(path).absolute()) if path else data,
        sess_options=session._sess_options_initial,
        providers=providers,
        provider_options=[_options(name, reported.get(name, {})) for name in providers],
        run=run_of(session),
    )


def _options(name: str, reported: dict[str, str]) -> dict[str, str]:
    if reported:
        # Built-in providers list every option, with "" for one that is not set.
        return {key: value for key, value in reported.items() if value}
    if installation.plugin_devices(name):
        return {} if installation.REPORTS_PLUGIN_OPTIONS else Unreported()
    return Unreported() if spec_of(name).package else {}
