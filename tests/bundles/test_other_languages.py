"""The graphs that pad and slice, driven as docs/bundles.md says: from Python, and from Node."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import dynshape
from dynshape._compile.passes import signature_of
from dynshape._trials import varied_inputs
from tests.docs import code_blocks
from tests.models import assert_same, check, detector, encoder, floats, model, plain, tokens

HAZARDS = sorted((Path(__file__).parents[1] / "rules" / "hazards").glob("*.onnxtxt"))


class Program:
    """It knows only onnxruntime and JSON."""

    def __init__(self, folder):
        self.folder = folder
        self.buckets = json.loads((folder / "bundle.json").read_text())["buckets"]

    def opened(self, file):
        return plain(self.folder / file)

    def step(self, file, values):
        session = self.opened(file)
        results = session.run(None, {x.name: values[x.name] for x in session.get_inputs()})
        return {y.name: each for y, each in zip(session.get_outputs(), results, strict=True)}

    def run(self, _, feeds):
        holding = (
            each
            for each in self.buckets
            if all(np.less_equal(feeds[n].shape, most).all() for n, most in each["inputs"].items())
        )
        self.bucket = bucket = next(holding, self.buckets[-1])
        padded = self.step(bucket["pad"], feeds)
        inputs = {name.removeprefix("padded/"): x for name, x in padded.items()}
        results = {f"padded/{name}": y for name, y in self.step(bucket["graph"], inputs).items()}
        return [*self.step(bucket["slice"], padded | results).values()]


def test_the_cheapest_bucket_is_taken_and_a_misfit_fails(tmp_path):
    dynshape.build(encoder(), tmp_path / "b", dims={0: [1, 2], 1: [8, 16]})
    program = Program(tmp_path / "b")
    for sizes, bucket in ((1, 3), (1, 8)), ((2, 8), (2, 8)), ((1, 9), (1, 16)):
        check(program, plain(encoder()), tokens(*sizes))
        assert tuple(program.bucket["sizes"].values()) == bucket
    with pytest.raises(Exception, match="sequence_length_is_over_its_maximum_of_16"):
        program.run(None, tokens(1, 17))
    with pytest.raises(Exception, match="inputs_disagree"):
        program.run(None, tokens(1, 4) | {"input_ids": np.ones((1, 5), np.int64)})


@pytest.mark.parametrize("end", ["y = Identity(h)", "c = Greater(h, x)  y = Cast<to = 1>(c)"])
def test_what_a_session_would_run_again_fails(tmp_path, end):
    source = model(
        f"""g (float[1,1,n,4] x) => (float[1,1,n,4] y) {{
            k = Transpose<perm = [0, 1, 3, 2]>(x)  s = MatMul(x, k)  w = Softmax(s)
            h = MatMul(w, x)  {end} }}"""
    )
    dynshape.build(source, tmp_path / "b", dims={"n": 8})
    check(program := Program(tmp_path / "b"), plain(source), {"x": floats(1, 1, 3, 4)})
    with pytest.raises(Exception, match=r"dynshape/.*NaN"):
        program.run(None, {"x": np.full((1, 1, 3, 4), np.nan, np.float32)})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    "path", HAZARDS[:: int(os.getenv("HAZARD_STEP", "12"))], ids=lambda x: x.stem
)
def test_hazards(path, tmp_path):
    proto = onnx.parser.parse_model(path.read_text())
    source, signature = proto.SerializeToString(), signature_of(proto.graph)
    explanation = dynshape.analyze(source)
    dims = {name: 16 for name in explanation.buckets if name not in explanation.follows}
    bundle = dynshape.build(source, tmp_path / "b", dims=dims)
    if not bundle.other_languages:
        assert bundle.settings["stages"] > 1 or bundle.settings["branches"] > 1
        return
    layouts = signature.layouts(dict.fromkeys(signature.dims, 12))
    feeds = varied_inputs(layouts, np.random.default_rng(0))
    feeds = {n: x + 1 if x.dtype.kind == "i" and "mask" not in n else x for n, x in feeds.items()}
    check(Program(tmp_path / "b"), plain(source), {n: np.asarray(x) for n, x in feeds.items()})


@pytest.mark.filterwarnings("ignore::dynshape.DynshapeWarning")
def test_a_model_that_is_more_than_padded_lists_no_buckets(tmp_path):
    dynshape.build(
        detector(), tmp_path / "b", dims=dict.fromkeys(dynshape.analyze(detector()).buckets, 16)
    )
    assert Program(tmp_path / "b").buckets == []


def test_the_manuals_node_program(tmp_path):
    if not (modules := os.getenv("NODE_MODULES")):
        pytest.skip("`make test-node` installs onnxruntime-node, and runs this")
    (program,) = (x.code for x in code_blocks("docs/bundles.md") if x.language == "js")
    assert len(program.splitlines()) < 40
    (tmp_path / "run.mjs").write_text(program)
    (tmp_path / "node_modules").symlink_to(Path(modules).resolve())
    dynshape.build(encoder(), tmp_path / "bundle", dims={0: 1, 1: [8, 16]})
    for length in (3, 11):
        feeds = tokens(1, length)
        command = [shutil.which("node"), "run.mjs", "bundle", *map(str, feeds["input_ids"][0])]
        lines = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
        results = {
            y["name"]: np.float32(y["data"]).reshape(y["dims"]) for y in map(json.loads, lines)
        }
        assert_same([results["hidden"], results["embedding"]], plain(encoder()).run(None, feeds))


def test_a_check_of_the_data_stops_the_request(tmp_path):
    source = model(
        "g (float[n] x, int64[1] at) => (y) "
        "{ s = Shape(x) end = Add(at, s) rows = Slice(table, at, end) y = Greater(x, rows) }",
        table=(12,),
    )
    dynshape.build(source, tmp_path / "b", dims={"n": 8})
    check(program := Program(tmp_path / "b"), plain(source), {"x": floats(3), "at": np.array([9])})
    with pytest.raises(Exception, match="reached_the_padding"):
        program.run(None, {"x": floats(3), "at": np.array([11])})
