"""A bundle: a plan and its graphs in a folder. Nothing here imports `onnx` or the compiler.

`manifest` is the format, `folder` reads its files, and `source` hands them to the executor.
`_tools/build.py` writes one. docs/formats.md describes the format, which is kept for good.
"""
