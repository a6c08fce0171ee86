"""The session: onnxruntime's surface, over the executor."""

from dynshape._serve.stats import BucketStats, Stats
from dynshape._session.session import InferenceSession, executor_of, source_of
from dynshape._session.stream import Stream
from dynshape._session.wrap import wrap

__all__ = ["BucketStats", "InferenceSession", "Stats", "Stream", "executor_of", "source_of", "wrap"]
