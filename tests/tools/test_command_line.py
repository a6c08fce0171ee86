import errno
import json
import subprocess
import sys
import warnings

import numpy as np
import pytest

from dynshape import InferenceSession
from dynshape._cli import main
from dynshape._runtime.cache.cache import Cache
from tests.models import assert_same, centring, encoder, model, plain, tokens
from tests.runtime.kit import QNN, need

VERBS = ["demo", "run", "explain", "verify", "warmup", "tune", "export", "cache", "exec"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(encoder())
    (tmp_path / "centring.onnx").write_bytes(centring())
    np.savez("in.npz", **tokens(2, 5))
    np.savez("pickled.npz", input_ids=np.array([{}]))
    return tmp_path


def printed_json(capsys, line):
    assert main([*line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_the_demo_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "dynshape", "demo"], text=True)
    assert "64 lengths took 3 compiles" in printed


@pytest.mark.parametrize("verb", VERBS)
def test_help(verb, capsys):
    assert main([verb, "--help"]) == 0
    assert capsys.readouterr().out.startswith(f"usage: dynshape {verb}")


def test_run(folder):
    assert (
        main(
            [
                "run",
                "model.onnx",
                "--dim",
                "1=16",
                "--inputs",
                "in.npz",
                "--output",
                "out",
                "--dump-dir",
                "d",
            ]
        )
        == 0
    )
    with np.load("out") as results:
        assert_same(
            [results["hidden"], results["embedding"]], plain(encoder()).run(None, tokens(2, 5))
        )
    (description,) = folder.glob("d/*/description.json")
    assert json.loads(description.read_text())["sizes"] == {"batch_size": 2, "sequence_length": 16}


def test_run_keeps_awkward_names_as_text(folder):
    source = model(
        'g (string[n] x) => (string[n] file, string[n] "../y") '
        '{ file = Identity(x) "../y" = Identity(x) }'
    )
    (folder / "names.onnx").write_bytes(source)
    np.savez("words.npz", x=np.array(["a", "b", "c"]))
    assert main(["run", "names.onnx", "--inputs", "words.npz", "--output", "out.npz"]) == 0
    with np.load("out.npz") as results:
        assert {name: "".join(x) for name, x in results.items()} == {"file": "abc", "..%2Fy": "abc"}


def test_run_reads_bytes_as_utf8(folder):
    (folder / "echo.onnx").write_bytes(
        model("g (string[n] x) => (string[n] y) { y = Identity(x) }")
    )
    np.savez("words.npz", x=np.array(["é".encode()]))
    assert main(["run", "echo.onnx", "--inputs", "words.npz", "--output", "out.npz"]) == 0
    with np.load("out.npz") as results:
        assert results["y"].tolist() == ["é"]


@pytest.mark.parametrize(
    ("field", "value"),
    [(8, 1), (10, 9), (10, 12), (10, 14)],
    ids=["encrypted", "64", "bz2", "lzma"],
)
def test_an_archive_that_cannot_be_unpacked_is_bad_input(folder, field, value, capsys):
    data = bytearray((folder / "in.npz").read_bytes())
    data[data.rfind(b"PK\x01\x02") + field] = value
    (folder / "in.npz").write_bytes(data)
    assert main(["run", "model.onnx", "--inputs", "in.npz", "--output", "out.npz"]) == 2
    assert capsys.readouterr().err.startswith("dynshape: error: Cannot read in.npz: ")


def test_a_lack_of_memory_is_one_message(monkeypatch, capsys):
    monkeypatch.setattr(InferenceSession, "run", lambda *_: np.empty(2**60, np.uint8))
    assert main(["run", "model.onnx", "--inputs", "in.npz", "--output", "out.npz"]) == 2
    assert "Out of memory. Unable to allocate" in capsys.readouterr().err


def test_explain(capsys):
    data = printed_json(
        capsys, "explain model.onnx --dim batch_size=1,4 --provider CPUExecutionProvider"
    )
    assert data["verdicts"] == {"batch_size": "safe", "sequence_length": "repaired"}
    assert data["buckets"]["batch_size"] == [1, 4] and data["buckets"]["sequence_length"][-1] == 512
    assert data["outputs"]["hidden"] == ["batch_size", "sequence_length", 8]
    assert "attention" in data["placement"]["CPUExecutionProvider"]
    assert main(["explain", "model.onnx"]) == 0
    assert (
        "Softmax [sequence_length]: set the padding to -inf (attention)" in capsys.readouterr().out
    )


def test_verify_exits_with_one_on_a_mismatch(capsys):
    assert printed_json(capsys, "verify centring.onnx --samples 3")["checked"] == 3
    assert main(["verify", "centring.onnx", "--padding", "plain", "--json"]) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["mismatch"]["node"] == "average"
    assert printed.err.startswith("dynshape: warning: ")


def test_listed_buckets_reach_each_verb(folder, capsys):
    line = "model.onnx --bucket batch_size=1,sequence_length=16 --bucket 0=4,1=8"
    listed = [{"batch_size": 1, "sequence_length": 16}, {"batch_size": 4, "sequence_length": 8}]
    assert printed_json(capsys, f"explain {line}")["combinations"] == listed
    assert printed_json(capsys, f"warmup {line} --cache-dir c")["buckets"] == listed[::-1]
    assert printed_json(capsys, f"verify {line}")["graphs"] == 2
    assert main(f"run {line} --inputs in.npz --output out.npz --dump-dir d".split()) == 0
    (description,) = folder.glob("d/*/description.json")
    assert json.loads(description.read_text())["sizes"] == listed[1]


def test_warmup_fills_the_cache(capsys):
    line = "warmup model.onnx --dim 1=8,16 --cache-dir cache"
    assert printed_json(capsys, line)["compiles"] == 2
    again = printed_json(capsys, line)
    assert (again["compiles"], again["cache_hits"]) == (0, 2)


@pytest.mark.filterwarnings("always::dynshape.DynshapeWarning")
def test_warmup_names_the_dims_that_it_cannot_cover(capsys):
    line = ["warmup", "centring.onnx", "--cache-dir", "cache", "--dim", "batch=1"]
    assert main(line) == 0
    assert "No last bucket is set for seq," in capsys.readouterr().err
    assert main([*line, "--bucket", "seq=8"]) == 0
    assert "No last bucket" not in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_warmup_fails_if_the_cache_keeps_nothing(monkeypatch, capsys):
    def full(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Cache, "commit", full)
    assert main(["warmup", "model.onnx", "--dim", "1=8,16", "--cache-dir", "cache"]) == 1
    assert "The cache lacks 2 of the 2 buckets" in capsys.readouterr().out


def test_warmup_links_the_buckets(capsys):
    line = "warmup centring.onnx --dim 0=1 --dim 1=4,8 --cache-dir cache --link --no-run"
    assert main(line.split()) == 2 and "cannot link" in capsys.readouterr().err
    with warnings.catch_warnings(action="ignore"):  # The emulator cannot load what it links.
        assert printed_json(capsys, f"{line} --provider {need(QNN)}")["ok"]
    entries = printed_json(capsys, "cache list --cache-dir cache")["entries"]
    assert [each["form"] for each in entries].count("linked") == 1


def test_warmup_fails_for_a_size_that_the_model_rejects(folder, capsys):
    """No analysis follows sizes through Unique, but the model needs at least 6 values."""
    (folder / "picky.onnx").write_bytes(
        model(
            "g (float[n] x) => (float y) <int64 sixth = {5}> "
            "{ e = Exp(x) u = Unique(e) y = Gather(u, sixth) }"
        )
    )
    assert main(["warmup", "picky.onnx", "--dim", "n=4,16", "--cache-dir", "cache"]) == 1
    assert "rejects the sizes of 1 of the buckets, such as n=4" in capsys.readouterr().out
    assert main(["warmup", "picky.onnx", "--cache-dir", "cache"]) == 1
    assert main(["warmup", "picky.onnx", "--dim", "n=8,16", "--cache-dir", "cache"]) == 0


def test_export(folder):
    assert (
        main(
            [
                "export",
                "model.onnx",
                "--dim",
                "0=1",
                "--dim",
                "1=8",
                "--output",
                "core.onnx",
                "--core",
            ]
        )
        == 0
    )
    assert plain(folder / "core.onnx").get_inputs()[0].shape == [1, 8]
    assert (folder / "core.json").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("explain absent.onnx", "absent.onnx"),
        ("explain in.npz", "in.npz"),
        ("explain model.onnx --dim seq=8", "The model's dims are"),
        ("explain model.onnx --dim 8", "is not NAME=BUCKETS"),
        ("explain model.onnx --provider Absent", "Absent"),
        ("explain model.onnx --provider-option a=b", "needs a --provider"),
        ("explain model.onnx --provider CPU --provider-option a", "is not KEY=VALUE"),
        ("run model.onnx --inputs absent.npz --output out.npz", "Cannot read absent.npz"),
        ("run model.onnx --inputs model.onnx --output out.npz", "not an .npz file"),
        ("run model.onnx --inputs pickled.npz --output out.npz", "Cannot read pickled.npz"),
        ("run model.onnx --inputs in.npz --output in.npz", "would overwrite an input"),
        ("run model.onnx --inputs in.npz --output no/out.npz", "Cannot write"),
        ("run model.onnx --inputs in.npz --output out.npz --dim 1=4", "over its largest bucket"),
        ("run centring.onnx --inputs in.npz --output out.npz", "Required inputs"),
        ("verify model.onnx --bucket 8", "buckets[0]"),
        ("explain model.onnx --bucket seq=8", "The model's dims are"),
        ("verify model.onnx --samples 0", "samples"),
        ("warmup model.onnx", "Give --cache-dir"),
    ],
)
def test_bad_input_exits_with_two_and_one_message(line, message, capsys):
    assert main(line.split()) == 2
    (printed,) = capsys.readouterr().err.splitlines()
    assert printed.startswith("dynshape: error: ") and message in printed
