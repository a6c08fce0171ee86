"""The session: onnxruntime's surface, wired to the routes that serve it."""

from dynshape._serve.stats import BucketStats, Stats
from dynshape._session.session import InferenceSession, routing_of
from dynshape._session.stream import Stream
from dynshape._session.wrap import wrap

__all__ = ["BucketStats", "InferenceSession", "Stats", "Stream", "routing_of", "wrap"]
