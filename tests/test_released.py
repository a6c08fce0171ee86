"""Programs and files from release 0.1.0 keep working.

That release wrote everything in released/: examples/ holds the code of its docs, and the rest it
made from `centring()`, with the buckets in DIMS. Never make them again with newer code.

released/bundles/ holds bundles of format 1, which `python -m tests.test_released` built. They may
be built again only until that format is released.
"""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import dynshape
from dynshape._cli import main
from tests.bundles.test_other_languages import Program
from tests.conftest import download
from tests.models import assert_same, centring, check, encoder, floats, plain, tokens
from tests.state import decoders
from tests.state import test_cross_attention as branched

RELEASED = Path(__file__).parent / "released"
DIMS = {"batch": 2, "seq": 8}
BUNDLES = {
    "padded": (centring, {"dims": DIMS}),
    "chat": (decoders.decoder, {"dims": {"batch": 2, "seq": [1, 4], "total": 16}, "merge": True}),
    "branches": (lambda: branched.MERGED[0], {"dims": branched.DIMS | {"batch": 2, "seq": 4}}),
}


@pytest.mark.parametrize("path", sorted(RELEASED.glob("examples/*")), ids=lambda path: path.stem)
def test_the_examples_run(path, tmp_path, monkeypatch):
    if "hf_hub_download" in path.read_text():
        download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(encoder())
    np.savez("in.npz", **tokens(1, 9))
    runpy.run_path(str(path))


@pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
def test_a_cache_is_listed_used_and_pruned(tmp_path, capsys):
    cache = shutil.copytree(RELEASED / "cache", tmp_path / "cache")

    def entries(*action):
        assert main(["cache", *action, "--verify", "--cache-dir", str(cache), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["entries"]

    (old,) = entries("list")
    assert (old["bucket"], old["damaged"]) == ("batch=2,seq=8", False)
    # New rules make another graph, so it compiles once more, and keeps that beside the old entry.
    for hits in (0, 1):
        with dynshape.InferenceSession(centring(), dims=DIMS, cache_dir=cache) as session:
            check(session, plain(centring()), {"x": floats(1, 3)})
            assert session.stats().cache_hits == hits
    assert entries("prune") == []
    assert old["key"] in [each["key"] for each in entries("prune", "--all")]


def test_a_traffic_file_is_tuned():
    tuning = dynshape.tune(RELEASED / "traffic.csv", buckets=6, model=centring())
    assert (tuning.dims, tuning.waste) == ({"batch": [1, 2], "seq": [3, 5, 8]}, 1)


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize("opened", [plain, dynshape.InferenceSession])
def test_an_export_runs(opened):
    session = opened(RELEASED / "padded.onnx")
    for shape in (1, 3), (2, 8):
        check(session, plain(centring()), {"x": floats(*shape)})
    with pytest.raises(Exception, match="seq_is_over_its_maximum_of_8"):
        session.run(None, {"x": floats(1, 9)})


def test_a_new_export_is_described_as_the_old_one_was(tmp_path):
    new = dynshape.export(centring(), tmp_path / "core.onnx", dims=DIMS, core=True)
    old = json.loads((RELEASED / "core.json").read_text())
    assert new.keys() >= old.keys()
    for field in ("format", "sizes", "follows", "real_inputs", "real_outputs"):
        assert new[field] == old[field]
    for each in new["size_inputs"].values():
        assert each.keys() in [theirs.keys() for theirs in old["size_inputs"].values()]
    labels = [onnx.load(folder / "core.onnx").metadata_props for folder in (tmp_path, RELEASED)]
    assert labels[0] == labels[1]


def test_a_bundle_pads_cuts_and_tiles():
    session = dynshape.InferenceSession(RELEASED / "bundles/padded")
    for shape in (1, 3), (5, 8), (2, 19):
        check(session, plain(centring()), {"x": floats(*shape)})
    check(Program(RELEASED / "bundles/padded"), plain(centring()), {"x": floats(1, 3)})


def test_a_bundle_holds_a_chat():
    session = dynshape.InferenceSession(RELEASED / "bundles/chat")
    chat = decoders.Chat(session.stream(), plain(decoders.decoder()))
    for count in (7, 1, 1):
        chat.say(count)


def test_a_bundle_takes_its_branches():
    stream = dynshape.InferenceSession(RELEASED / "bundles/branches").stream()
    for feeds, y, _ in branched.steps(plain(branched.MERGED[0]), (3, 1), floats(2, 5, 4)):
        assert_same(stream.run(None, feeds), [y])


if __name__ == "__main__":
    for name, (make, keywords) in BUNDLES.items():
        dynshape.build(make(), RELEASED / "bundles" / name, **keywords)
