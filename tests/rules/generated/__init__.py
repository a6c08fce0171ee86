"""Valid nodes of every operator, drawn at random and checked against onnxruntime.

The generators are in `tests/rules/generators/`. See docs/writing-a-rule.md.
"""
