"""Drawing nodes and graphs at random, and checking them against onnxruntime.

The generators are in `tests/rules/families/`. See docs/writing-a-rule.md.
"""
