"""What `build` refuses, how it writes, and what it compiles."""

import json
import shlex

import onnxruntime as ort
import pytest

import dynshape
from dynshape import ConfigError, ProviderError, UnsafePaddingError
from dynshape._cli import main
from dynshape._runtime.compiling import Backend
from tests.bundles.kit import DIMS, opened, rewrite
from tests.docs import code_blocks
from tests.models import centring, check, encoder, floats, model, plain, tokens
from tests.runtime.kit import CPU, QNN, emulator, files_in, need, options
from tests.session import test_checks as checks
from tests.session.test_checks import device  # noqa: F401

SMALL = {"batch": 1, "seq": [4, 8]}


def test_a_dim_with_no_last_bucket_is_refused(tmp_path):
    with pytest.raises(ConfigError, match=r"no last bucket is set for seq\. .* --dim 'seq=SIZES'"):
        dynshape.build(centring(), tmp_path / "b", dims={"batch": 1})
    with pytest.raises(ConfigError, match="seq is not padded"):
        dynshape.build(centring(), tmp_path / "b", dims={"batch": 1, "seq": "exact"})
    assert not any(tmp_path.iterdir())


def test_only_a_bundle_is_replaced(tmp_path):
    for sizes in (4, 8):
        bundle = dynshape.build(centring(), tmp_path / "b", dims={"batch": 1, "seq": sizes})
        assert bundle.buckets["seq"] == [sizes]
    (tmp_path / "b" / "notes.txt").write_text("mine")
    with pytest.raises(ConfigError, match=r"holds notes\.txt"):
        dynshape.build(centring(), tmp_path / "b", dims=SMALL)
    with pytest.raises(ConfigError, match="is a file"):
        dynshape.build(centring(), tmp_path / "b" / "notes.txt", dims=SMALL)
    assert [path.name for path in tmp_path.iterdir()] == ["b"]


def test_an_interrupted_build_leaves_the_old_bundle_and_resumes(tmp_path, monkeypatch):
    keywords = {"providers": [need(QNN)], "dims": SMALL, "cache_dir": tmp_path / "cache"}
    keywords["overflow"] = "error"  # Or it would also hold the graphs of tiles.
    dynshape.build(centring(), output := tmp_path / "b", dims=SMALL)
    before, compile_, compiled = files_in(output), Backend.compile, []

    def counted(backend, job):
        if len(compiled) == 1 and job.label not in compiled and not resumed:
            raise KeyboardInterrupt
        result = compile_(backend, job)
        compiled.extend([job.label] * (not result.cached))
        return result

    monkeypatch.setattr(Backend, "compile", counted)
    resumed = False
    with pytest.raises(KeyboardInterrupt):
        dynshape.build(centring(), output, **keywords)
    assert files_in(output) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b", "cache"]
    resumed = True
    assert [each["form"] for each in dynshape.build(centring(), output, **keywords).graphs] == [
        "context"
    ] * 2
    assert compiled == ["batch=1,seq=8", "batch=1,seq=4"]


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_each_graph_is_checked_as_it_is_built(tmp_path, device):  # noqa: F811
    def built(**keywords):
        dims = {"batch": 1, "seq": 8}
        keywords |= {"providers": [checks.LIAR], "dims": dims, "overflow": "error"}
        dynshape.build(checks.layered(), tmp_path / "b", **keywords)
        checks.serve(session := opened(tmp_path / "b"), 1, 5)
        return session.stats()

    assert built().buckets[0].error < 1e-5
    assert built(check=False).buckets[0].error is None
    device.lie = checks.scaling("Sub")
    with pytest.raises(UnsafePaddingError, match=r"'centre'.* Build with fallback=True"):
        built()
    assert built(fallback=True).cpu_runs == 1
    assert json.loads((tmp_path / "b" / "bundle.json").read_text())["buckets"] == []


def test_the_manuals_command_for_qnn(tmp_path, monkeypatch, capsys):
    need(QNN)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(encoder())
    (command,) = (x.code for x in code_blocks("docs/bundles.md") if "--provider QNN" in x.code)
    assert main([*shlex.split(command.replace("\\\n", " "))[1:], "--json"]) == 0
    assert "Compiling" in capsys.readouterr().err

    at_run_time = [(QNN, emulator() | {"htp_performance_mode": "burst"})]
    check(opened("for-qnn", providers=at_run_time), plain(encoder()), tokens(1, 9), 5e-2)
    with pytest.raises(ProviderError, match="htp_arch: 73, now 75"):
        opened("for-qnn", providers=[(QNN, {"htp_arch": "75"})])
    with pytest.raises(ProviderError, match=f"provider: {QNN}, now {CPU}"):
        opened("for-qnn", providers=[CPU])

    def on_windows(manifest):
        manifest["built_for"]["onnxruntime"][1] = "another build"
        manifest["built_for"]["providers"][0]["settings"]["backend_path"] = "QnnHtp.dll"

    rewrite(tmp_path / "for-qnn", on_windows)
    opened("for-qnn")
    rewrite(tmp_path / "for-qnn", lambda x: x["built_for"]["providers"][0].update(version="0.1"))
    with pytest.raises(ProviderError, match=r"version: 0\.1, now"):
        opened("for-qnn")


def test_linked_graphs_are_one_binary(tmp_path):
    """The emulator cannot load it."""
    bundle = dynshape.build(centring(), tmp_path / "b", None, [need(QNN)], dims=SMALL, link=True)
    assert len(bundle.graphs) > 1 and {each["form"] for each in bundle.graphs} == {"linked"}
    assert len([*(tmp_path / "b").rglob("*.bin")]) == 1
    with pytest.raises(ConfigError, match="cannot link"):
        dynshape.build(centring(), tmp_path / "c", dims=SMALL, link=True)


def test_static_graphs_suit_any_onnxruntime_that_computes_them_alike(tmp_path):
    dynshape.build(centring(), folder := tmp_path / "b", dims=SMALL)
    rewrite(folder, lambda manifest: manifest["built_for"].update(onnxruntime=["9.0", "other"]))
    check(opened(folder), plain(centring()), {"x": floats(1, 3)})
    rewrite(folder, lambda manifest: manifest.update(releases=[[9, 0], None]))
    with pytest.raises(ProviderError, match=r"onnxruntime: 9\.0, now"):
        opened(folder)


def test_a_rule_that_asks_for_the_release_limits_the_bundle(tmp_path):
    source = model("g (int64[n] x) => (int64[1] y) { y = ReduceMean(x) }")
    dynshape.build(source, tmp_path / "b", dims={"n": 4})
    assert any(json.loads((tmp_path / "b" / "bundle.json").read_text())["releases"])


def test_the_session_options_of_the_build_are_used_again(tmp_path):
    level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    dynshape.build(centring(), tmp_path / "b", options(graph_optimization_level=level), dims=SMALL)
    session = dynshape.InferenceSession(tmp_path / "b")
    assert session.get_session_options().graph_optimization_level == level
    with pytest.raises(ProviderError, match="graph_optimization_level"):
        opened(tmp_path / "b")


def test_explain_lists_what_a_bundle_holds(tmp_path, capsys):
    bundle = dynshape.build(encoder(), tmp_path / "b", dims=DIMS)
    assert main(["explain", str(tmp_path / "b"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == bundle.to_dict()
    assert (bundle.buckets, len(bundle.graphs), bundle.other_languages) == (DIMS, 4, True)
    for text in (
        CPU,
        "sequence_length: 8, 16",
        "hidden: [batch_size, sequence_length, 8]",
        "Softmax",
    ):
        assert text in str(bundle)
