"""What `verify`, `explain` and the command line say of merging."""

import dynshape
from dynshape._cli import main
from dynshape._plan.merging import RunSizes
from tests.models import encoder, model

DIMS = {"batch_size": 1, "sequence_length": 64}


def test_verify_checks_requests_in_shared_runs():
    verification = dynshape.verify(encoder(), dims=DIMS, merge=True)
    assert verification.ok and verification.merged == verification.checked
    assert "shared runs" in str(verification)


def test_verify_finds_a_fault_that_only_a_neighbour_shows(monkeypatch):
    owners = RunSizes.owners
    monkeypatch.setattr(RunSizes, "owners", lambda self, packed_axis: owners(self, packed_axis) * 0)
    verification = dynshape.verify(encoder(), dims=DIMS, merge=True)
    assert not verification.ok and "only when it shares a run" in str(verification)


def test_the_command_line_warms_and_verifies_merged_graphs(tmp_path, capsys):
    (path := tmp_path / "encoder.onnx").write_bytes(encoder())
    given = [str(path), "--dim", "batch_size=1", "--dim", "sequence_length=64", "--merge"]
    assert main(["warmup", *given, "--cache-dir", str(tmp_path / "cache")]) == 0
    session = dynshape.InferenceSession(path, dims=DIMS, merge=True, cache_dir=tmp_path / "cache")
    session.warmup()
    assert (session.stats().compiles, session.stats().cache_hits) == (0, 1)
    assert main(["verify", *given]) == 0
    assert "shared runs" in capsys.readouterr().out


def test_explain_says_which_way_and_what_prevents_the_other():
    assert "requests stack and pack" in str(dynshape.analyze(encoder()))
    source = model("g (float[batch, 2, seq] x) => (y) { [wide] y = Conv(x, w) }", w=(2, 2, 3))
    report = dynshape.analyze(source)
    assert "they cannot pack: at the Conv node 'wide'" in str(report)
    assert report.to_dict()["merging"]["ways"] == ("stack",)
