"""Memory for the caches that `run` returns, used again once the caller has let go of them."""

import math
import weakref
from collections import deque
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dynshape._serve.cell import Shape

_SMALL = 1 << 16  # Bytes. The system's allocator recycles these by itself.
_MOST_KEPT = 2


class Recycler:
    """Makes the arrays of one output, as onnxruntime's arena does.

    Each is a little larger than the last, so the system's allocator often maps fresh pages for it,
    and to touch those takes several times as long as the copy.
    """

    def __init__(self) -> None:
        self._free: deque[NDArray[np.uint8]] = deque(maxlen=_MOST_KEPT)

    def empty(self, shape: Shape, dtype: np.dtype[Any]) -> NDArray[Any]:
        if (size := math.prod(shape) * dtype.itemsize) < _SMALL:
            return np.empty(shape, dtype)
        block = self._block(size)
        # numpy follows views back to an array whose base is no array, so each keeps this one alive.
        array = np.frombuffer(block.data[:size], dtype)
        weakref.finalize(array, self._free.append, block)
        return array.reshape(shape)

    def _block(self, size: int) -> NDArray[np.uint8]:
        try:
            while not size <= len(block := self._free.pop()) <= 2 * size:
                pass
        except IndexError:
            return np.empty(size + size // 4, np.uint8)
        return block
