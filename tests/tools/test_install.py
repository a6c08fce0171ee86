"""`install`, `models=` and `exec`: getting under a library that opens models on first use."""

import os
import signal
import subprocess
import sys

import onnxruntime as ort
import pytest

import dynshape
from dynshape import ConfigError, DynshapeWarning
from dynshape._cli import main
from tests.models import centring, check, encoder, floats, model, plain
from tests.runtime.kit import posix_only

pytestmark = pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
INDEX, MAXIMUM = "ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE"


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small").mkdir()
    for name in ("a_det.onnx", "a_rec.onnx", "small/model.onnx"):
        (tmp_path / name).write_bytes(centring())
    yield
    dynshape.uninstall()


class Lazy:
    def open(self, path):
        return ort.InferenceSession(path)


def bucket_of(session):
    check(session, ort.InferenceSession(centring()), {"x": floats(1, 3)})
    return session.stats().buckets[0].sizes["seq"]


def test_install_lasts_until_uninstall():
    constructor = ort.InferenceSession.__init__
    dynshape.install(dims={"seq": 4})
    sessions = dynshape.install(dims={"seq": 8})
    first = Lazy().open("a_det.onnx")
    with dynshape.patch(dims={"seq": 6}):
        inner = ort.InferenceSession("a_det.onnx")
    second = Lazy().open("a_rec.onnx")
    dynshape.uninstall()
    assert sessions == [first, second]
    assert [*map(bucket_of, (first, inner, second))] == [8, 6, 8]
    assert ort.InferenceSession.__init__ is constructor


def test_each_model_gets_the_keywords_of_its_first_pattern(tmp_path):
    models = {
        "*_det*.onnx": {"dims": {"seq": 16}},
        "small/*.onnx": None,
        "a_*": {"overflow": "error"},
    }
    with dynshape.patch(dims={"batch": 1, "seq": 8}, models=models) as sessions:
        detector, recogniser, left, unnamed = map(
            ort.InferenceSession,
            (tmp_path / "a_det.onnx", "a_rec.onnx", tmp_path / "small/model.onnx", centring()),
        )
    assert sessions == [detector, recogniser, unnamed] and type(left) is ort.InferenceSession
    assert [*map(bucket_of, sessions)] == [16, 8, 8]
    check(unnamed, left, {"x": floats(2, 3)})
    with pytest.raises(dynshape.ShapeError):
        recogniser.run(None, {"x": floats(2, 3)})


def test_settings_that_had_no_effect_are_reported():
    with (
        pytest.warns(DynshapeWarning, match=r"'\*_cls\*'.* opened: a_det\.onnx"),
        dynshape.patch(models={"*_cls*": {}}),
    ):
        ort.InferenceSession("a_det.onnx")
    dynshape.install(dims={"sqe": 8}, models={"*_rec*": {"dims": {"width": 8}}})
    with pytest.raises(ConfigError, match=r"'width'.* Their dims are batch, seq"):
        ort.InferenceSession("a_rec.onnx")
    ort.InferenceSession("a_det.onnx")
    with pytest.warns(DynshapeWarning, match="selects no dim") as caught:
        dynshape.uninstall()
    assert "'sqe'" in str(caught[0].message)


@pytest.mark.parametrize(
    "models", [["*.onnx"], {"": {}}, {1: {}}, {"*": 8}, {"*": {"seq": 8}}, {"*": {"dims": 8}}]
)
def test_bad_models_are_refused_at_once(models):
    with pytest.raises(ConfigError):
        dynshape.install(models=models)
    assert type(plain(centring())) is ort.InferenceSession


def test_a_patch_that_is_never_entered_warns():
    with pytest.warns(DynshapeWarning, match="does nothing until it is entered"):
        dynshape.patch()


def test_patch_decorates_a_function():
    opened = dynshape.patch(dims={"seq": 8})(lambda: ort.InferenceSession(centring()))
    assert [bucket_of(opened()), bucket_of(opened())] == [8, 8]


def test_a_library_that_opens_more_after_the_block_is_reported():
    library = Lazy()
    with dynshape.patch():
        library.open("a_det.onnx")
    Lazy().open("a_det.onnx")  # Another object may well be meant to stay as it is.
    with pytest.warns(DynshapeWarning, match=r"Lazy opened a_rec\.onnx after.*install"):
        assert type(library.open("a_rec.onnx")) is ort.InferenceSession


PROGRAM = """
import sys, numpy, onnxruntime, neighbour
session = onnxruntime.InferenceSession("a_det.onnx")
session.run(None, {"x": numpy.ones((1, 3), "f")})
print(__name__, sys.argv[1:], session.stats().buckets[0].sizes["seq"])
sys.exit(7)
"""


def executed(*words, **variables):
    command = [sys.executable, "-m", "dynshape", "exec", *words]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


def first_on(variable, folder):
    return {variable: os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))}


def test_exec_runs_a_script_as_python_would(tmp_path):
    (tmp_path / "small/program.py").write_text(PROGRAM)
    (tmp_path / "small/neighbour.py").touch()
    done = executed(
        "--bucket", "seq=8", "--dim", "sqe=4", "--stats", "small/program.py", "--dim", "-v"
    )
    assert (done.returncode, done.stdout) == (7, "__main__ ['--dim', '-v'] 8\n")
    assert "(sqe) selects no dim" in done.stderr
    assert "a_det.onnx: 1 run, 1 compile," in done.stderr


def test_exec_shows_the_failure_of_a_module(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM.replace("sys.exit(7)", "open('absent')"))
    (tmp_path / "neighbour.py").touch()
    done = executed("--models", '{"*_det*": {"dims": {"1": 6}}}', "-m", "program", "x")
    assert (done.returncode, done.stdout) == (1, "__main__ ['x'] 6\n")
    assert "Traceback" in done.stderr and "FileNotFoundError" in done.stderr


WORKERS = """
import multiprocessing, subprocess, sys

def work(module):
    __import__(module)
    import numpy, onnxruntime, sitecustomize
    session = onnxruntime.InferenceSession("a_det.onnx")
    session.run(None, {"x": numpy.ones((1, 3), "f")})
    print(session.stats().buckets[0].sizes["seq"], sitecustomize.OWNER, flush=True)

if __name__ == "__main__":
    subprocess.run([sys.executable, "-c", "import sys; print('dynshape' in sys.modules)"])
    for method, module in (("spawn", "dynshape._cli"), ("fork", "onnxruntime")):
        if method == "fork":
            import onnxruntime
        worker = multiprocessing.get_context(method).Process(target=work, args=[module])
        worker.start()
        worker.join()
"""


@posix_only
def test_exec_takes_a_command_and_reaches_its_processes(tmp_path):
    (command := tmp_path / "small/serve").write_text(f"#!{sys.executable}{WORKERS}")
    command.chmod(0o755)
    (tmp_path / "small/sitecustomize.py").write_text("OWNER = 'user'")
    (temporary := tmp_path / "temporary").mkdir()
    paths = first_on("PATH", command.parent) | first_on("PYTHONPATH", command.parent)
    done = executed("--dim", "seq=8", "--stats", "serve", TMPDIR=str(temporary), **paths)
    assert (done.returncode, done.stdout) == (0, "False\n8 user\n8 user\n"), done.stderr
    assert done.stderr.count("a_det.onnx: 1 run, 1 compile,") == 2
    assert "dynshape: warning" not in done.stderr
    assert not [*temporary.glob("dynshape*")]


@posix_only
def test_exec_reports_when_it_is_terminated(tmp_path):
    program = PROGRAM.replace("sys.exit(7)", "import signal; signal.raise_signal(signal.SIGTERM)")
    (tmp_path / "program.py").write_text(program)
    (tmp_path / "neighbour.py").touch()
    done = executed("--stats", "program.py", **{INDEX: "1,2", MAXIMUM: "8"})
    assert done.returncode == -signal.SIGTERM
    assert "a_det.onnx: 1 run, 1 compile," in done.stderr
    (warning,) = [line for line in done.stderr.splitlines() if "dynshape: warning" in line]
    assert INDEX in warning and "dynamic on axis 2" in warning


def test_exec_says_when_a_command_opens_no_session():
    done = executed("python", "-c", "raise SystemExit(3)")
    assert done.returncode == 3 and "opened no onnxruntime session" in done.stderr


def test_a_variable_is_reported_only_if_no_model_has_its_axis(monkeypatch):
    monkeypatch.setenv(INDEX, "1")
    monkeypatch.setenv(MAXIMUM, "8")
    vector = model("g (float[n] x) => (float[n] y) { y = Relu(x) }")
    with pytest.warns(DynshapeWarning, match=f"{INDEX} .* no effect.* axis 1"), dynshape.patch():
        ort.InferenceSession(vector)
    with dynshape.patch():
        ort.InferenceSession(vector)
        assert bucket_of(ort.InferenceSession("a_det.onnx")) == 8


@pytest.mark.parametrize("line", ["", "absent.py", "-m absent", "--dim 8 a_det.onnx"])
def test_exec_refuses_bad_input(line, capsys, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "argv", [])
    assert main(["exec", *line.split()]) == 2
    assert capsys.readouterr().err.startswith("dynshape: error: ")


def test_a_library_may_pass_any_keyword_that_onnxruntime_takes():
    with dynshape.patch(dims={"seq": 8}):
        session = ort.InferenceSession("a_det.onnx", enable_fallback=0, padding="plain")
    assert bucket_of(session) == 8


def test_buckets_from_an_iterator_reach_every_session():
    with dynshape.patch(buckets=({"seq": size} for size in (8, 16))) as sessions:
        ort.InferenceSession("a_det.onnx"), ort.InferenceSession("a_rec.onnx")
    assert [*map(bucket_of, sessions)] == [8, 8]


def test_a_model_with_buckets_of_its_own_still_uses_the_shared_dims():
    with dynshape.patch(dims={"seq": 8}, models={"*_det*": {"buckets": [{"batch": 2}]}}):
        session = ort.InferenceSession("a_det.onnx")
        ort.InferenceSession(encoder())
    assert bucket_of(session) == 8
