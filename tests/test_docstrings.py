"""The examples in docstrings run, and each public function has one."""

import doctest
import importlib
import inspect

import numpy as np
import onnxruntime
import pytest

import dynshape
from tests.docs import ROOT, code_blocks
from tests.state.decoders import decoder

MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted((ROOT / "dynshape").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")
@pytest.mark.parametrize("name", MODULES)
def test_the_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code_blocks("docs/tutorial.md")[0].code, {})  # It writes centre.onnx.
    (tmp_path / "decoder.onnx").write_bytes(decoder())
    imports = {"dynshape": dynshape, "np": np, "onnxruntime": onnxruntime}
    result = doctest.testmod(importlib.import_module(name), extraglobs=imports, verbose=False)
    assert result.attempted
    assert not result.failed


def test_each_public_function_has_an_example():
    public = {name: getattr(dynshape, name) for name in dynshape.__all__}
    names = {name for name, each in public.items() if inspect.isfunction(each)}
    names = names - {"uninstall"} | {"InferenceSession", "Stream"}  # `install` shows `uninstall`.
    assert [name for name in names if ">>> " not in public[name].__doc__] == []
