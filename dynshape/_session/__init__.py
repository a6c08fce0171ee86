"""The session: onnxruntime's surface, wired to a plan, a pool of buckets and recipes."""

from dynshape._serve.stats import BucketStats, Stats
from dynshape._session.session import InferenceSession
from dynshape._session.wrap import wrap

__all__ = ["BucketStats", "InferenceSession", "Stats", "wrap"]
