"""Buckets map one copy of the weights, which leaves nothing behind."""

import gc
import os
import signal
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from dynshape._model.external import point
from dynshape._runtime.cache import scratch
from tests.runtime.kit import (
    CPU,
    HEAVY,
    OPENVINO,
    QNN,
    Rig,
    bytes_in,
    finish,
    linux_only,
    mlp,
    need,
    parse,
    posix_only,
    start,
)


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Where scratch folders go."""
    (tmp_path / "memory").mkdir()
    monkeypatch.setattr(scratch, "_MEMORY", tmp_path / "memory")
    return tmp_path / "memory"


@pytest.fixture(scope="module")
def heavy():
    return mlp(**HEAVY).SerializeToString()


def mapped_from(folder):
    lines = Path("/proc/self/maps").read_text().splitlines()
    return [line.split()[5] for line in lines if str(folder) in line]


@linux_only
@pytest.mark.parametrize("cached", [False, True])
def test_buckets_map_the_same_packed_weights(home, heavy, cached):
    rig = Rig(heavy, cache_dir=home if cached else None)
    loaded = [rig.serve(size) for size in range(1, 6)]
    sharing = len(loaded) if cached else len(loaded) - 1
    assert len(set(mapped_from(home))) == HEAVY["layers"]
    assert len(mapped_from(home)) >= HEAVY["layers"] * sharing
    assert bytes_in(home) < 2.1 * len(heavy)


def test_one_bucket_or_a_small_model_needs_no_folder(home, heavy):
    lone, small = Rig(heavy), Rig()
    lone.serve(1)
    small.serve(1)
    small.serve(2)
    assert not list(home.iterdir())


@posix_only
def test_closing_or_dropping_the_backend_removes_the_folder(home, heavy):
    closed, dropped = Rig(heavy), Rig(heavy)
    loaded = [rig.serve(size) for size in (1, 2) for rig in (closed, dropped)]
    assert len(list(home.iterdir())) == 2
    closed.backend.close()
    del dropped
    gc.collect()
    assert not list(home.iterdir())
    closed.check(loaded[-1], 2)


@posix_only
def test_buckets_work_without_the_folder(home, heavy, monkeypatch):
    rig = Rig(heavy)
    for size in (1, 2):
        rig.serve(size)
    scratch.shutil.rmtree(home)
    rig.serve(3)
    monkeypatch.setattr(scratch.tempfile, "tempdir", str(home))
    rig = Rig(heavy)
    for size in (1, 2):
        rig.serve(size)


@posix_only
@pytest.mark.parametrize("ending", ["exit", "kill", "kill the group"])
def test_nothing_outlives_the_process(tmp_path, ending):
    code = """
        from dynshape._runtime.cache import scratch
        scratch._MEMORY = Path("absent")
        rig = Rig(mlp(**HEAVY))
        loaded = [rig.serve(size) for size in (1, 2)]
        if os.fork() == 0:
            rig.backend.close()  # This must leave the parent's folder alone.
            os._exit(0)
        os.wait()
        print(flush=True)
        sys.stdin.read()
    """
    process = start(code, cwd=tmp_path, env={"TMPDIR": str(tmp_path)}, start_new_session=True)
    with process:
        process.stdout.readline()
        assert list(tmp_path.glob("dynshape*/weights/*"))
        if ending != "exit":
            (os.kill if ending == "kill" else os.killpg)(process.pid, signal.SIGKILL)
    for _ in range(6000):
        if not list(tmp_path.glob("dynshape*")):
            break
        time.sleep(0.01)
    assert not list(tmp_path.glob("dynshape*"))


@posix_only
def test_abandoned_folders_are_swept_and_live_ones_are_not(home):
    live = scratch.Scratch(1)
    abandoned, foreign = home / f"dynshape-weights-{'0' * 16}", home / "dynshape-weights-mine"
    for folder in (live.path, abandoned, foreign):
        folder.mkdir(exist_ok=True)
        os.utime(folder, (0, 0))
    scratch.Scratch(1).close()
    assert set(home.iterdir()) == {live.path, foreign}
    live.close()


@pytest.mark.parametrize("provider", [CPU, QNN, OPENVINO])
def test_nothing_is_written_to_the_current_folder(tmp_path, monkeypatch, provider):
    monkeypatch.chdir(tmp_path)
    rig = Rig(provider=need(provider))
    rig.serve(4)
    rig.serve(8)
    assert not list(tmp_path.iterdir())


@posix_only
@pytest.mark.parametrize("cached", [False, True])
def test_external_weights_over_2_gb_are_not_copied(tmp_path, home, cached):
    rows, width = 600_000, 1024
    model = parse("g (int64[n] ids) => (float[n, 1024] y) { y = Gather(table, ids) }")
    table = model.graph.initializer.add(name="table", dims=[rows, width])
    table.data_type = TensorProto.FLOAT
    point(table, location="table.data")
    onnx.save(model, tmp_path / "model.onnx")
    last = np.arange(width, dtype=np.float32)
    with (tmp_path / "table.data").open("wb") as file:  # Sparse, so it takes no room.
        file.seek((rows - 1) * last.nbytes)
        file.write(last.tobytes())

    rig = Rig(tmp_path / "model.onnx", cache_dir=home if cached else None)
    for size in (1, 2, 2):
        compiled = rig.backend.compile(rig.job(size))
        (result,) = compiled.run(["y"], {"ids": np.full(size, rows - 1)}, None)
        np.testing.assert_array_equal(result, [last] * size)
    assert compiled.cached == cached
    assert bytes_in(home) < 10_000


@linux_only
@pytest.mark.download
def test_eight_minilm_buckets_take_a_fraction_of_the_memory(minilm):
    code = """
        def used():
            text = Path("/proc/self/smaps_rollup").read_text()
            return int(text.split("Pss:")[1].split()[0])
        before, runs = used(), []
        rig = Rig(sys.argv[1])
        for size in (8, 12, 16, 24, 32, 48, 64, 96):
            if sys.argv[2] == "plain":
                runs.append(ort.InferenceSession(sys.argv[1], providers=[CPU]).run)
            else:
                runs.append(rig.backend.compile(rig.job(1, size)).run)
            runs[-1](["last_hidden_state"], rig.feeds(1, size), None)
        print(used() - before)
    """
    plain, ours = (int(finish(start(code, minilm, side))) for side in ("plain", "ours"))
    assert ours <= 0.45 * plain
