"""The code blocks of the docs."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]


@dataclass(frozen=True)
class Block:
    language: str
    tested: bool
    code: str


def code_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(r"^```(\w+)( notest)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [Block(language, not skipped, code) for language, skipped, code in found]
