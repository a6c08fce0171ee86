"""The `tune` command's own options. The shared ones are in test_with_model.py."""

import argparse
import json
import sys

import pytest

from dynshape._cli import tune as command
from dynshape._errors import ConfigError


@pytest.fixture
def run(saved, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = saved("batch,length,count\n1,9,5\n1,12,5\n3,60,1\n4,64,1\n")

    def run(options, **shared):
        parser = argparse.ArgumentParser()
        command._tune_arguments(parser)
        parser.set_defaults(model=None, dims=None, providers=None, provider_options=None)
        parser.set_defaults(**{"json": False, **shared})
        assert (
            command.tune_verb.run(parser.parse_args(["--sizes", str(path), *options.split()])) == 0
        )
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ("--buckets 4", "--dim batch=1,4 --dim length=12,64"),
        ("--max-waste 1.2", "--dim batch=1,4 --dim length=12,64"),
        ("--buckets 4 --multiple-of 8", "--dim batch=8 --dim length=16,64"),
        ("--buckets 4 --multiple-of length=8", "--dim batch=1,4 --dim length=16,64"),
    ],
)
def test_the_first_line_is_ready_to_paste(run, options, line):
    assert run(options).splitlines()[0] == line


def test_json_is_all_that_is_printed(run):
    printed = run("--buckets 6", dims="batch=1,8;length=auto:512", json=True)
    assert json.loads(printed)["dims"] == {"batch": [1, 8], "length": [12, 64, 512]}


def test_plot(run, tmp_path):
    pytest.importorskip("matplotlib")
    run("--buckets 4 --plot buckets.svg")
    image = (tmp_path / "buckets.svg").read_text()
    assert all(f"<!-- {label} -->" in image for label in ("batch", "length", "12", "64"))


def test_a_plot_without_matplotlib_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ConfigError, match=r"dynshape\[plot\]"):
        run("--buckets 4 --plot buckets.png")


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.csv", "end it in"), ("missing/a.png", "does not exist"), ("folder.png", "cannot write")],
)
def test_a_plot_that_cannot_be_written(run, tmp_path, name, message):
    pytest.importorskip("matplotlib")
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(ConfigError, match=message):
        run(f"--buckets 4 --plot {name}")


@pytest.mark.parametrize(
    ("options", "message"),
    [("", "--buckets N"), ("--buckets 4 --multiple-of 8 --multiple-of batch=2", "not both")],
)
def test_refusals(run, options, message):
    with pytest.raises(ConfigError, match=message):
        run(options)


def test_a_malformed_multiple_is_a_usage_error(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run("--buckets 4 --multiple-of eight")
    assert "expected N or NAME=N" in capsys.readouterr().err
