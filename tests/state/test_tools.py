"""Warm-up, the cache, verify and export cover every graph of a chat."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import dynshape
from dynshape._cli import main
from dynshape._serve.cell import Cell
from tests.models import assert_same, plain
from tests.state.decoders import DIMS, Chat, decoder
from tests.state.test_cross_attention import MERGED

SOURCE = decoder()
FLAGS = ["--dim", "batch=1", "--dim", "seq=1,8", "--dim", "total=48", "--state"]


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(SOURCE)
    return str(tmp_path / "model.onnx")


def test_a_warmed_cache_holds_the_whole_chat(path, tmp_path):
    assert main(["warmup", path, "--cache-dir", str(tmp_path / "cache"), *FLAGS, "auto"]) == 0
    session = dynshape.InferenceSession(path, dims=DIMS, state="auto", cache_dir=tmp_path / "cache")
    chat = Chat(session.stream(), plain(path))
    for count in (11, 1, 3):
        chat.say(count)
    assert (session.stats().compiles, session.stats().cache_hits) == (0, 2)


def test_verify_finds_state_that_is_kept_wrongly(path, monkeypatch):
    arguments = ["verify", path, "--samples", "4", *FLAGS, "past_key_values.*=present.*"]
    assert main(arguments) == 0
    placed = Cell.placed

    def forgetting(cell, *where):
        if cell.memory.zeros:
            cell.memory.array[...] = 0
        return placed(cell, *where)

    monkeypatch.setattr(Cell, "placed", forgetting)
    assert "in a stream" in str(dynshape.verify(path, dims=DIMS, state="auto", samples=4))


class Exported:
    """A program that knows only the description, as docs/formats.md gives it."""

    def __init__(self, folder):
        self.graphs = json.loads((folder / "core.json").read_text())["graphs"]
        self.sessions = {each["file"]: plain(folder / each["file"]) for each in self.graphs}
        self.state = {}

    def run(self, names, feeds):
        real = {"batch": 1, "seq": feeds["input_ids"].shape[1]}
        real["past"] = (past := feeds["attention_mask"].shape[1] - real["seq"])
        graph = [each for each in self.graphs if each["sizes"]["seq"] >= real["seq"]][-1]
        session, given = self.sessions[graph["file"]], {}

        def value(formula, i=None):
            names = real | {"bucket": SimpleNamespace(**graph["sizes"]), "i": i}
            return eval(str(formula), names | {"is_natural": lambda size: int(size >= 0)})

        for each in session.get_inputs():
            if form := graph["size_inputs"].get(each.name):
                elements = [*map(value, form.get("elements", ()))] or [
                    value(form["element_at_i"], i) for i in range(np.prod(form["shape"]))
                ]
                given[each.name] = np.array(elements, form["dtype"]).reshape(form["shape"])
            elif each.name in feeds:
                given[each.name] = np.zeros(each.shape, np.int64)
                given[each.name][tuple(map(slice, feeds[each.name].shape))] = feeds[each.name]
            else:
                given[each.name] = self.state.setdefault(each.name, np.zeros(each.shape, "f"))
        outputs = list(graph["real_outputs"])
        results = {
            name: result[tuple(slice(value(n)) for n in graph["real_outputs"][name])]
            for name, result in zip(outputs, session.run(outputs, given), strict=True)
        }
        for name, place in graph["append"].items():
            assert place["axis"] == 2
            self.state[place["to"]][:, :, past : past + real["seq"]] = results[name]
        return [results["logits"]]


def test_the_exported_graphs_hold_a_chat(path, tmp_path):
    output = str(tmp_path / "core.onnx")
    assert main(["export", path, "--core", "--output", output, *FLAGS, "auto"]) == 0
    assert sorted(each.name for each in tmp_path.glob("core*.onnx")) == ["core.2.onnx", "core.onnx"]
    chat = Chat(Exported(tmp_path), plain(SOURCE))
    for count in (5, 1, 8, 1):
        chat.say(count)
    kept = [x[:, :, :15] for x in chat.stream.state.values()]
    assert_same(kept, list(chat.state.values()))


def test_each_branch_is_exported(tmp_path):
    dims = {"batch": 1, "seq": 1, "past": 8, "source": 8}
    graphs = dynshape.export(MERGED[0], tmp_path / "core.onnx", dims=dims, core=True, state="auto")
    first, later = graphs["graphs"]
    assert (first["when"], later["when"]) == tuple({"use_cache_branch": [n]} for n in (False, True))
    assert later["unchanged"] == ["past_key_values.0.encoder"]


def test_state_needs_the_core(tmp_path):
    with pytest.raises(dynshape.ConfigError, match="Export with core"):
        dynshape.export(SOURCE, tmp_path / "whole.onnx", dims=DIMS, state="auto")


def test_a_decoder_verifies_though_a_step_outgrows_the_bucket_of_its_cache():
    assert dynshape.verify(SOURCE, dims={"batch": 1, "seq": 8, "past": 4}).ok
