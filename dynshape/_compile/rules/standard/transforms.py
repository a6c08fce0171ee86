"""Operators that turn a whole signal, matrix or text into something else."""

from typing import Any

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from dynshape._compile.ir.dependence import GLOBAL
from dynshape._compile.ir.facts import FLOAT32, INT32, Leak, Tensor, UnreliableShape, finite
from dynshape._compile.ir.node import Node
from dynshape._compile.ir.registry import Trait, rule
from dynshape._compile.ir.repairs import along, cast, filled, filled_with
from dynshape._plan.windows import Window
from dynshape._sizes import Size, is_padded, position


def _single(value: Any) -> Size:
    size: Size = value[0] if isinstance(value, list) else value
    return size


@rule("DFT")
def fourier(
    node: Node,
    x: Tensor,
    *,
    dft_length: Any = None,
    axis: Any = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    index = x.axis((-2 if node.opset >= 20 else 1) if axis is None else int(np.ravel(axis)[0]))
    size, to_real = x.shape[index], inverse and onesided
    length = 2 * (size - 1) if to_real else size
    length = length if dft_length is None else _single(dft_length)
    if onesided and x.shape[-1] != (2 if inverse else 1) and isinstance(x.shape[-1], int):
        raise UnreliableShape("ONNX refuses this one-sided transform once it knows the shape")
    if onesided:  # Where the last size is not fixed, a request's own graph comes here again.
        node.require(x.shape[-1], "==", 2 if inverse else 1)
    node.across(x, [index, -1])
    node.depends(GLOBAL, length)
    if is_padded(length) or is_padded(x.shape[-1]) or (to_real and is_padded(size)):
        raise Leak("its frequencies depend on the real length", size, length, x.shape[-1])
    axes = x.resized(index, length // 2 + 1 if onesided and not inverse else length)
    y = node.emit([*axes[:-1], 1 if to_real else 2], filled(node, x, 0, [index]))
    return y.but(span=finite(x))


@rule("STFT", traits=Trait.HEAVY)
def short_time_fourier(
    node: Node,
    signal: Tensor,
    window: Tensor | None = None,
    *,
    frame_step: Any,
    frame_length: Any = None,
    onesided: int = 1,
) -> Tensor:
    """A real frame holds only real samples."""
    length = window.shape[0] if window and frame_length is None else _single(frame_length)
    step, samples = _single(frame_step), signal.shape[1]
    fixed = (length, step, *signal.shape[2:], *(window.shape if window else ()))
    node.across(signal, [1], Window(0, length - 1, step) if isinstance(step, int) else GLOBAL)
    node.depends(GLOBAL, *fixed)
    if any(map(is_padded, fixed)):
        raise Leak("its frames depend on a real size", *fixed)
    node.require(samples, ">=", length, certain=True)
    shape = [
        signal.shape[0],
        (samples - length) // step + 1,
        length // 2 + 1 if onesided else length,
        2,
    ]
    return node.emit(shape, signal, window).but(span=finite(signal, window))


@rule("Det")
def determinant(node: Node, x: Tensor) -> Tensor:
    size = node.equal(*x.shape[-2:])
    node.across(x, [-2, -1])
    if is_padded(size):
        with node.repairing("set the padding to the identity", size):
            rows, columns = (along(node, position(), x, axis, INT32) for axis in (-2, -1))
            x = filled_with(node, x, cast(node, node.op("Equal", rows, columns), x.dtype), [-2, -1])
    return node.emit(x.axes[:-2], x)


@rule("TfIdfVectorizer")
def count_ngrams(node: Node, x: Tensor, *, ngram_indexes: list[int], **pool: Any) -> Tensor:
    node.across(x, [-1])
    if x.axes[-1].padded:  # No n-gram of the pool holds this token, so none reaches the padding.
        words, numbers = pool.get("pool_strings"), pool.get("pool_int64s", [])
        unknown = (
            max(words, key=len) + "?" if words else min({*range(len(numbers) + 1)} - {*numbers})
        )
        x = filled(node, x, unknown, [-1])
    return node.emit(x.resized(-1, max(ngram_indexes) + 1), x).but(dtype=FLOAT32)


@rule("BitCast", traits=Trait.POINTWISE | Trait.FACTORED | Trait.EMPTY)
def reinterpret(node: Node, x: Tensor, *, to: int) -> Tensor:
    return node.emit(x.axes, x).but(dtype=np.dtype(tensor_dtype_to_np_dtype(to)))
