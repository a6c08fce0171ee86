"""docs/messages.md quotes each warning and error of the source, and nothing that is gone.

A *site* is a call that words a message. Its text is the strings among its arguments, and those of
the variables that they name. A site with no text of its own must be listed in `RELAYS`.
"""

import ast
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tests.docs import ROOT

PACKAGE = ROOT / "dynshape"
ERRORS = {"DynshapeError", "FeedError", "ProviderError", "ShapeError", "UnsafePaddingError"}
WARNINGS = {"warn", "_warn", "_warn_once", "warning"}
FALLBACKS = {"Notice", "Verdict", "slower", "to_cpu"}
UNUSED = [f"_tools/patch/opener.py:unused{each}" for each in ("", "_variables", "_patterns")]

# Functions that pass on a message, and the functions or constants that word it, if those are not
# sites themselves.
RELAYS = {
    "_errors.py:warn": [],
    "_runtime/loading.py:__call__": [],
    "_runtime/loading.py:loaded": [],  # The text is onnxruntime's.
    "_runtime/providers/choice.py:resolve": ["_runtime/providers/installation.py:explain_absence"],
    "_serve/cases.py:_accepted": [],
    "_serve/cases.py:_within": ["_compile/planning/notices.py:dispute"],
    "_serve/cases.py:to_cpu": [],
    "_serve/cases.py:way_out": [
        "_compile/planning/lowering.py:_NOT_FINITE",
        "_compile/planning/lowering.py:_SPECIAL_VALUES",
        "_compile/planning/lowering.py:_UNEQUAL_ROWS",
        "_serve/gathering.py:_NAN_IN_EXTREME",
    ],
    "_serve/fallbacks.py:note": [],
    "_serve/pool.py:load": [],
    "_serve/pool.py:settle": [],
    "_tools/patch/__init__.py:_block": UNUSED,
    "_tools/patch/__init__.py:uninstall": UNUSED,
    "_tools/patch/program.py:_warn_of_unused_dims": UNUSED,
    "_tools/patch/program.py:report": UNUSED,
}


@dataclass(frozen=True)
class Site:
    path: Path
    function: str
    call: str
    texts: tuple[str, ...]

    @property
    def place(self):
        return f"{self.path.as_posix()}:{self.function}"


@cache
def modules():
    paths = sorted(PACKAGE.rglob("*.py"))
    return {path.relative_to(PACKAGE): ast.parse(path.read_text("utf-8")) for path in paths}


def strings(node):
    """The string literals in a piece of source, without its docstrings."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        yield node.value
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
        for child in ast.iter_child_nodes(node):
            yield from strings(child)


def wording(call, statements):
    """The strings of a call, and of the latest assignment to each variable in it."""
    names = {each.id for each in ast.walk(call) if isinstance(each, ast.Name)}
    earlier = [x for x in statements if isinstance(x, ast.Assign) and x.lineno < call.lineno]
    values = {ast.unparse(x.targets[0]): x.value for x in sorted(earlier, key=lambda x: x.lineno)}
    parts = [call, *(values[name] for name in names & values.keys())]
    return tuple(text for part in parts for text in strings(part))


@cache
def sites():
    found = {}
    for path, module in modules().items():
        for function in (x for x in ast.walk(module) if isinstance(x, ast.FunctionDef)):
            inside = list(ast.walk(function))
            for call in (x for x in inside if isinstance(x, ast.Call)):
                kind = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
                if kind == "note" and "fallbacks" in ast.unparse(call.func):
                    kind = "warn"
                is_silent = kind == "Verdict" and len(call.args) < 2
                if kind in {*ERRORS, *WARNINGS, *FALLBACKS, "ConfigError"} and not is_silent:
                    found[call] = Site(path, function.name, kind, wording(call, inside))
    return list(found.values())


@cache
def quotations():
    return re.findall(r'"([^"]+)"', re.sub(r"`.*?`", "", (ROOT / "docs/messages.md").read_text()))


def is_quoted(texts):
    return any(quotation in text for quotation in quotations() for text in texts)


def has_words(site):
    return any(len(text.split()) > 2 for text in site.texts)


def definition(place):
    path, name = place.split(":")
    for node in ast.walk(modules()[Path(path)]):
        if isinstance(node, ast.FunctionDef) and node.name == name:
            return node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node
    raise AssertionError(f"{place} is gone")


def test_each_warning_and_error_is_quoted():
    unlisted = [
        (site.place, site.texts)
        for site in sites()
        if site.call != "ConfigError"
        and not is_quoted(site.texts)
        and (has_words(site) or site.place not in RELAYS)
    ]
    assert unlisted == [], "Add a row to docs/messages.md."


def test_each_message_that_is_passed_on_is_quoted():
    assert RELAYS.keys() <= {site.place for site in sites()}
    origins = [origin for each in RELAYS.values() for origin in each]
    assert [each for each in origins if not is_quoted(list(strings(definition(each))))] == []


def test_each_package_that_refuses_a_setting_has_an_example():
    refusals = [site for site in sites() if site.call == "ConfigError"]
    quoted = {site.path.parent for site in refusals if is_quoted(site.texts)}
    assert {site.path.parent for site in refusals} == quoted


def test_each_quotation_is_in_the_source():
    source = "\n".join(text for module in modules().values() for text in strings(module))
    assert [each for each in quotations() if each not in source] == []
