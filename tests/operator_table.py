"""Prints docs/operators.md from the registry. `make docs` runs it."""

from collections import defaultdict

import dynshape._compile.rules  # noqa: F401 (importing it registers the rules)
from dynshape._compile.ir.registry import NEWEST, all_rules

INTRODUCTION = f"""# Operators

This page is generated from the registry of rules by `make docs`. The rules were checked up to opset
{NEWEST[""]}.

An operator needs a rule only where a padded tensor reaches it. One with no rule is replaced by its
ONNX function body if it has one, as GroupNormalization does. Anything else
[falls back](guarantee.md#fallbacks), and so does a form of a listed operator that its rule cannot
make exact. `dynshape explain` gives the reason.

| Family | Domain | Operators |
|---|---|---|"""


def page():
    families = defaultdict(set)
    for rule in all_rules():
        families[rule.family.replace("_", " "), rule.domain or "ai.onnx"].add(rule.op)
    rows = [f"| {f} | {d} | {', '.join(sorted(ops))} |" for (f, d), ops in sorted(families.items())]
    return "\n".join([INTRODUCTION, *rows])


if __name__ == "__main__":
    print(page())
