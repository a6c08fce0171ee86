"""The only user of onnxruntime: providers, compiles, the disk cache and the pool of buckets."""

from dynshape._runtime import fork, memory
from dynshape._runtime.adopt import Adopted, adopt
from dynshape._runtime.backend import Backend
from dynshape._runtime.cache.upkeep import CacheContents, CacheEntry, list_cache, prune_cache
from dynshape._runtime.initializers import load_as_configured
from dynshape._runtime.job import Compiled, Job, Run
from dynshape._runtime.options import idle_session
from dynshape._runtime.ort import CPU, RUN_ERRORS, VERSION, onnxruntime_module, quietly
from dynshape._runtime.pool import Pool, Slot
from dynshape._runtime.values import to_numpy, to_ort_value
from dynshape._runtime.weights import evaluate, reference

__all__ = [
    "CPU",
    "RUN_ERRORS",
    "VERSION",
    "Adopted",
    "Backend",
    "CacheContents",
    "CacheEntry",
    "Compiled",
    "Job",
    "Pool",
    "Run",
    "Slot",
    "adopt",
    "evaluate",
    "fork",
    "idle_session",
    "list_cache",
    "load_as_configured",
    "memory",
    "onnxruntime_module",
    "prune_cache",
    "quietly",
    "reference",
    "to_numpy",
    "to_ort_value",
]
