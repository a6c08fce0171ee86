"""The only user of onnxruntime: providers, compiles, the disk cache and the pool of buckets."""

from dynshape._runtime.backend import Backend
from dynshape._runtime.job import Compiled, Job, Run
from dynshape._runtime.ort import (
    RUN_ERRORS,
    Adopted,
    adopt,
    onnxruntime_module,
    reference,
    to_numpy,
    to_ort_value,
)
from dynshape._runtime.pool import Pool, Slot

__all__ = [
    "RUN_ERRORS",
    "Adopted",
    "Backend",
    "Compiled",
    "Job",
    "Pool",
    "Run",
    "Slot",
    "adopt",
    "onnxruntime_module",
    "reference",
    "to_numpy",
    "to_ort_value",
]
