"""The code blocks of the docs, and the models that their examples open."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tests.models import encoder, model, tokens

ROOT = Path(__file__).parents[1]
GUIDE_TO_RULES = "docs/writing-a-rule.md"
MANUAL = ["README.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, "CHANGELOG.md"]


@dataclass(frozen=True)
class Block:
    language: str
    tested: bool
    code: str

    @property
    def file(self):
        """The name in a first line such as `# server.py`, which a reader saves the block under."""
        found = re.match(r"# (\w+\.py)\n", self.code)
        return found and found[1]


def code_blocks(page):
    text = (ROOT / page).read_text(encoding="utf-8")
    found = re.findall(r"^```(\w+)( notest)?\n(.*?)^```", text, re.DOTALL | re.MULTILINE)
    return [Block(language, not skipped, code) for language, skipped, code in found]


def upscaler():
    """Doubles a picture, with a squeeze-and-excite gate."""
    return model(
        """
        upscaler (float[1, 3, height, width] image) => (float[1, 3, tall, wide] large) {
            features = Conv<pads = [1, 1, 1, 1]>(image, first)
            summary = GlobalAveragePool(features)
            gate = Sigmoid(summary)
            gated = Mul(features, gate)
            blocks = Conv<pads = [1, 1, 1, 1]>(gated, second)
            large = DepthToSpace<blocksize = 2>(blocks)
        }
        """,
        first=(4, 3, 3, 3),
        second=(12, 4, 3, 3),
    )


def write_examples(folder):
    (folder / "model.onnx").write_bytes(encoder())
    (folder / "upscaler.onnx").write_bytes(upscaler())
    np.savez(folder / "in.npz", **tokens(1, 9))
