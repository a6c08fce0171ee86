"""The docs' examples run and print what the docs show, and their links and tables are current."""

import doctest
import inspect
import re
import shlex
import subprocess
import sys
import tomllib
from contextlib import suppress

import pytest

import dynshape
from dynshape._cli import main
from dynshape._compile.ir.registry import Trait
from tests.conftest import download
from tests.docs import GUIDE_TO_RULES, MANUAL, PAGES, ROOT, code_blocks, write_examples
from tests.operator_table import page as operator_page
from tests.runtime.kit import QNN, need

END = "-- end of block --\n"
PREAMBLE = """
import os, subprocess, sys
from dynshape._cli import main

def run_program(words):
    command = [sys.executable, "-m", "dynshape", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    ours = [line for line in done.stderr.splitlines(True) if line.startswith("dynshape:")]
    print(done.stdout, *ours, sep="", end="")
    return done.returncode and done.stderr
"""


def as_python(block):
    """What a reader does with a block: save it, run it, or type its dynshape commands."""
    if block.file:
        return f"open({block.file!r}, 'w').write({block.code!r})"
    if block.language == "python":
        return block.code
    lines = []
    for line in block.code.replace("\\\n", " ").splitlines() if block.language == "sh" else ():
        command, *words = shlex.split(line, comments=True)
        if command == "export":
            lines.append(f"os.environ.update([{words[0].split('=')}])")
        elif command == "dynshape":
            call = f"{'run_program' if words[0] == 'exec' else 'main'}({words})"
            lines.append(f"assert (status := {call}) == {int('# exits with 1' in line)}, status")
    return "\n".join(lines)


def blocks_of(page):
    return [block for block in code_blocks(page) if block.tested]


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(as_python, blocks_of(page)))])
def test_the_examples_run_and_print_what_is_shown(page, tmp_path):
    """A `text` block is the output of the block before it, and `...` in it stands for anything."""
    blocks = blocks_of(page)
    script = "".join(f"{as_python(block)}\nprint({END!r}, end='')\n" for block in blocks)
    if "hf_hub_download" in script:
        download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    if QNN in script:
        need(QNN)
    write_examples(tmp_path)
    (tmp_path / "example.py").write_text(PREAMBLE + script, encoding="utf-8")
    printed = subprocess.check_output([sys.executable, "example.py"], cwd=tmp_path, text=True)
    for real, shown in zip(printed.split(END), blocks[1:], strict=False):
        if shown.language == "text":
            assert doctest.OutputChecker().check_output(shown.code, real, doctest.ELLIPSIS), real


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
    page = (ROOT / GUIDE_TO_RULES).read_text()
    sources = [path.read_text() for path in (ROOT / "dynshape/_compile/rules").rglob("*.py")]
    examples = re.findall(r"```python notest\n(@(?:merging_)?rule.*?)```", page, re.DOTALL)
    assert examples
    for example in examples:
        assert any(example in source for source in sources), example
    assert [trait.name for trait in Trait if f"`{trait.name}`" not in page] == []


def test_the_table_of_operators_is_current():
    assert (ROOT / "docs/operators.md").read_text("utf-8") == operator_page() + "\n", "make docs"


def test_the_manual_names_each_public_name_keyword_and_option(capsys):
    names = set(dynshape.__all__)
    for each in (getattr(dynshape, name) for name in dynshape.__all__):
        if each is dynshape.InferenceSession or inspect.isfunction(each):
            names |= inspect.signature(each).parameters.keys() - {"keywords", "path_or_bytes"}
        names |= {name for name in getattr(each, "__dataclass_fields__", ()) if name[0] != "_"}
    for verb in "run", "exec", "explain", "verify", "warmup", "tune", "build", "export":
        with suppress(SystemExit):
            main([verb, "--help"])
    names |= set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))
    text = "\n".join((ROOT / page).read_text("utf-8") for page in MANUAL)
    words = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`+([^`]+)`+", text))))
    assert names - words == set()


@pytest.mark.parametrize(
    ("page", "left_out"), [("README.md", "onnxruntime"), ("docs/bundles.md", "onnx")]
)
def test_an_install_without_dependencies_lists_all_the_others(page, left_out):
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (line,) = (block.code for block in code_blocks(page) if "--no-deps" in block.code)
    listed = set(line.split()) - {"pip", "install", "--no-deps", ".", "&&"}
    assert listed == {re.match(r"\w+", each)[0] for each in needed} - {left_out}


def test_the_changelog_starts_with_this_release():
    releases = re.findall(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text("utf-8"), re.MULTILINE)
    assert releases[0] == dynshape.__version__
