"""Stands in for onnxruntime's MIGraphX provider, which needs a GPU, with MIGraphX's own library.

dynshape works as it would for the provider. Each graph that it hands over gets onnxruntime's basic
rewrites, as it does before any provider sees it, and then goes to MIGraphX whole.
"""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime as ort
import pytest

from dynshape._runtime import factory
from dynshape._runtime.providers import installation
from tests.runtime.kit import CPU, MIGRAPHX, ROOT

RUN = Path(os.environ.get("MIGRAPHX_HOME", ROOT / ".venv-migraphx"), "run")


class Worker:
    def __init__(self):
        self.process, self.runs = None, 0

    def __call__(self, *request):
        self.process = self.process or subprocess.Popen(
            [RUN, os.path.realpath(sys.executable), Path(__file__).with_name("worker.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            ok, value = pickle.load(self.process.stdout)
        except (EOFError, BrokenPipeError):
            ok, value = False, f"it crashed with status {self.stop()}"
        if not ok:
            raise RuntimeError(f"MIGraphX: {value}")
        self.runs += request[0] == "run"
        return value

    def stop(self):
        process, self.process = self.process, None
        if process:
            process.communicate()
        return process and process.returncode


class OnMIGraphX:
    """A native session whose runs go to MIGraphX."""

    def __init__(self, native, graph, worker, halves):
        self._native, self._worker = native, worker
        self._outputs = [value.name for value in graph.graph.output]
        self._program = worker("compile", graph.SerializeToString(), halves)

    def run(self, names, feeds, options):
        results = self._worker("run", self._program, feeds)
        if len(results) != len(self._outputs):
            raise RuntimeError("MIGraphX: it leaves out an output")
        return [results[self._outputs.index(name)] for name in names or self._outputs]

    def get_provider_graph_assignment_info(self):
        return []

    def __getattr__(self, name):
        return getattr(self._native, name)


@pytest.fixture(scope="module")
def worker():
    if not RUN.exists():
        pytest.skip("MIGraphX is not here: `make test-migraphx` gets Debian's package, if it can")
    yield (worker := Worker())
    worker.stop()


@pytest.fixture
def migraphx(worker, monkeypatch, tmp_path):
    """Returns a function like `onnxruntime.InferenceSession`, and has dynshape use it too."""
    real = factory.InferenceSession

    def session_for(graph, options, providers, **keywords):
        if providers == [CPU]:
            return real(graph, options, providers, **keywords)
        ((_, settings),) = providers
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(tmp_path / "graph.onnx")
        session = real(graph, options, [CPU], **keywords)
        halves = settings.get("migraphx_fp16_enable") == "1"
        session._sess = OnMIGraphX(
            session._sess, onnx.load(tmp_path / "graph.onnx"), worker, halves
        )
        session.get_providers = lambda: [MIGRAPHX, CPU]
        return session

    monkeypatch.setattr(installation, "is_available", lambda name: True)
    monkeypatch.setattr(factory, "InferenceSession", session_for)
    return session_for
