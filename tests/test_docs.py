"""The docs' examples run, their links lead somewhere, and their generated page is current."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from dynshape._compile.ir.registry import Trait
from tests.conftest import download
from tests.docs import PAGES, ROOT, code_blocks
from tests.models import encoder, tokens
from tests.operator_table import page as operator_page
from tests.runtime.kit import QNN, need


def script(page):
    """The page's Python and its dynshape commands, in order, as one program."""
    parts = []
    for block in code_blocks(page):
        if block.tested and block.language == "python":
            parts.append(block.code)
        elif block.tested and block.language == "sh":
            for line in block.code.replace("\\\n", " ").splitlines():
                if (words := shlex.split(line, comments=True))[:1] == ["dynshape"]:
                    parts.append(f"from dynshape._cli import main\nassert main({words[1:]}) == 0\n")
    return "\n".join(parts)


@pytest.mark.parametrize("page", [page for page in PAGES if script(page)])
def test_the_examples_run(page, tmp_path):
    if "hf_hub_download" in script(page):
        download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if QNN in script(page):
        need(QNN)
    (tmp_path / "model.onnx").write_bytes(encoder())
    np.savez(tmp_path / "in.npz", **tokens(1, 9))
    (tmp_path / "example.py").write_text(script(page), encoding="utf-8")
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", (ROOT / page).read_text("utf-8")):
        file, _, anchor = link.partition("#")
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings], link


def test_the_guide_to_rules_quotes_real_rules_and_lists_every_trait():
    page = (ROOT / "docs/writing-a-rule.md").read_text()
    sources = [path.read_text() for path in (ROOT / "dynshape/_compile/rules").rglob("*.py")]
    examples = re.findall(r"```python notest\n(@(?:merging_)?rule.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        assert any(example in source for source in sources), example
    assert [trait.name for trait in Trait if f"`{trait.name}`" not in page] == []


def test_the_table_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text("utf-8") == operator_page() + "\n", "make docs"
