"""When a bucket that failed to compile is worth another attempt."""

import math
import re
import time
from dataclasses import dataclass
from typing import Self

# How systems and drivers say that they have run out of threads, memory or files.
_SHORTAGE = re.compile(
    r"pthread_create|_beginthreadex|temporarily unavailable|too many open files|bad.alloc"
    r"|out.?of.?(device.?|host.?)?memory|(cannot|failed to) allocate|alloc(ation)?.failed",
    re.IGNORECASE,
)
_ON_A_DEVICE = re.compile(r"device.?memory|cuda|cudnn|cublas|\bhip", re.IGNORECASE)
_DEVICE_PAUSE = 30.0  # Loaded buckets hold a device's memory, so its shortage seldom passes soon.
_QUICK = 1.0


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    until: float  # On the monotonic clock. Infinite unless the cause is a shortage.

    @classmethod
    def of(cls, error: Exception, seconds: float) -> Self:
        """Attempts that take long are spaced out, so that they take a fifth of the time at most."""
        cause = str(error.__cause__ or error)
        pause = 4 * seconds if seconds > _QUICK else 0.0
        if _ON_A_DEVICE.search(cause):
            pause = max(pause, _DEVICE_PAUSE)
        return cls(str(error), time.monotonic() + pause if _SHORTAGE.search(cause) else math.inf)

    @property
    def is_shortage(self) -> bool:
        return self.until < math.inf

    @property
    def stands(self) -> bool:
        return time.monotonic() < self.until
