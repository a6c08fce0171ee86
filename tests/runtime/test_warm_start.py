"""A warm start neither analyses nor compiles, and an upgrade costs only the analysis."""

import shutil
from pathlib import Path

import pytest

import dynshape
from dynshape._compile.planning import cases
from dynshape._runtime.cache import prune_cache, version
from tests.rules.harness import check_session, plain, session_for
from tests.rules.test_hazards import NAMES, load, requests
from tests.runtime.kit import QNN, files_in, finish, need, start

pytestmark = pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")


@pytest.fixture
def analyses(monkeypatch):
    made, analyse = [], cases.analyse
    monkeypatch.setattr(cases, "analyse", lambda *three: made.append(three) or analyse(*three))
    return made


def serve(name, cache, **keywords):
    model, dims = load(name)
    session = session_for(model, **{"dims": dims, "cache_dir": cache} | keywords)
    *_, feeds = requests(model, dims)
    check_session(session, feeds, plain(model)(feeds), name)
    return session.stats().compiles


@pytest.mark.parametrize("name", NAMES[::9])
def test_a_restart_reads_the_analysis_back(tmp_path, analyses, name):
    if serve(name, tmp_path):
        analyses.clear()
        assert serve(name, tmp_path) == 0
        assert all(constraints.witness for *_, constraints in analyses)


def test_other_settings_an_upgrade_or_damage_analyse_again(tmp_path, analyses, monkeypatch):
    def counts(**keywords):
        analyses.clear()
        return serve("conv__stacked_bias", tmp_path, **keywords), len(analyses)

    assert [counts(), counts()] == [(1, 1), (0, 0)]
    assert counts(dims=dict.fromkeys(load("conv__stacked_bias")[1], "exact"))[1] == 1
    monkeypatch.setattr(version, "_source_digest", lambda: "newer")
    assert [counts(), counts()] == [(0, 1), (0, 0)]
    for note in tmp_path.glob("*/*.note"):
        note.write_bytes(note.read_bytes().replace(b"stages", b"stagse"))
    assert [counts(), counts()] == [(0, 1), (0, 0)]
    prune_cache(tmp_path, max_bytes=0)
    assert not files_in(tmp_path)


def test_a_qnn_session_compiles_nothing_after_every_source_file_has_changed(tmp_path):
    """The other process also orders its sets differently."""
    shutil.copytree(Path(dynshape.__file__).parent, tmp_path / "new" / "dynshape")
    for path in (tmp_path / "new").rglob("*.py"):
        path.write_bytes(path.read_bytes() + b"# Changed.\n")
    model, dims = load("attention__additive_mask")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    arguments = (str(tmp_path / "model.onnx"), None, [need(QNN)])
    keywords = {"dims": dims, "cache_dir": str(tmp_path / "cache")}
    dynshape.InferenceSession(*arguments, **keywords).warmup(run=False)
    code = f"""
        import dynshape
        session = dynshape.InferenceSession(*{arguments}, **{keywords})
        session.warmup(run=False)
        print("new" in Path(dynshape.__file__).parts, session.stats().compiles)
    """
    output = finish(start(code, cwd=tmp_path / "new", env={"PYTHONHASHSEED": "1"}))
    assert output.split()[-2:] == ["True", "0"]
