import ctypes
import os
import warnings
from pathlib import Path
from types import SimpleNamespace

import onnx
import pytest

from dynshape._errors import DynshapeWarning
from dynshape._runtime import factory
from dynshape._runtime.providers import installation
from tests.runtime.kit import CPU, OWN_CACHES


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    """Most faults here end in a warning and a right answer, which would otherwise pass unseen."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", DynshapeWarning)
        yield


def native_variables():
    """MIGraphX's variables, as the C library gives them to a provider, less the empty ones."""
    getenv = ctypes.CDLL(None).getenv if os.name == "posix" else lambda name: None
    getenv.restype = ctypes.c_char_p
    names = (name for name in os.environ if name.startswith("ORT_MIGRAPHX_"))
    return {name: value.decode() for name in names if (value := getenv(name.encode()))}


@pytest.fixture
def handed(monkeypatch):
    """The CPU stands in for any provider. Lists what each session was handed."""
    seen, real = [], factory.InferenceSession

    def stand_in(graph, sess_options, by_name, **keywords):
        if by_name == [CPU]:
            return real(graph, sess_options, by_name, **keywords)
        name, settings = by_name[0]
        folder = settings.get(OWN_CACHES.get(name)) or settings.get("cache_dir")
        had_engine = bool(folder) and Path(folder, "engine").exists()
        if folder and not had_engine:
            Path(folder, "engine").write_text("compiled")
        proto = (
            onnx.load(graph) if isinstance(graph, Path) else onnx.load_from_string(graph)
        ).graph
        about = {"settings": settings, "had_engine": had_engine, "options": sess_options}
        about["variables"] = native_variables()
        seen.append(SimpleNamespace(name=proto.name, graph=proto, **about))
        session = real(graph, sess_options, [CPU], **keywords)
        session.get_providers = lambda: [name, CPU]
        return session

    monkeypatch.setattr(installation, "is_available", lambda name: True)
    monkeypatch.setattr(factory, "InferenceSession", stand_in)
    return seen
