"""The only user of onnxruntime. What this module exports needs neither `onnx` nor a model.

`compiling` turns a model's static graphs into sessions, and `cache` keeps them on disk.
"""

from dynshape._runtime import fork, memory
from dynshape._runtime.factory import Factory, differences
from dynshape._runtime.job import Compiled, Job, Run, Saved, SizeGraph, Verdict
from dynshape._runtime.loading import Loader
from dynshape._runtime.options import idle_session
from dynshape._runtime.ort import CPU, RUN_ERRORS, VERSION, onnxruntime_module, quietly
from dynshape._runtime.providers.spec import Form
from dynshape._runtime.values import to_numpy, to_ort_value

__all__ = [
    "CPU",
    "RUN_ERRORS",
    "VERSION",
    "Compiled",
    "Factory",
    "Form",
    "Job",
    "Loader",
    "Run",
    "Saved",
    "SizeGraph",
    "Verdict",
    "differences",
    "fork",
    "idle_session",
    "memory",
    "onnxruntime_module",
    "quietly",
    "to_numpy",
    "to_ort_value",
]
