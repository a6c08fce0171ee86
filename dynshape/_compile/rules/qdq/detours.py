"""Other forms for some steps that providers get wrong, or cannot compile, in a quantised graph."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import TensorProto

from dynshape._compile.ir.facts import FLOAT32, INT32, Tensor
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.qdq.grids import attribute
from dynshape._compile.rules.qdq.writer import Writer

# QNN gathers rows of 8, 16 or 32 bytes of integers wrongly, once there are 32 indices or more.
_MISGATHERED_ROWS = (4, 8, 16, 32)
_MOST_SAFE_INDICES = 16


def detoured(writer: Writer, steps: Sequence[Step]) -> list[Step]:
    read_by_nodes = {name for step in steps if step.op == step.origin.op for name in step.inputs}
    with writer.collecting() as result:
        for step in steps:
            if _widens_int32(writer, step, is_read=step.outputs[0] in read_by_nodes):
                _multiply(writer, step)
            elif dequantizer := _sliced_weights(writer, step):
                stored, *scale = dequantizer.inputs
                part = writer.add(step, "Slice", stored, *step.inputs[1:], **step.attributes)
                result.append(replace(dequantizer, inputs=[part, *scale], outputs=step.outputs))
            elif _has_risky_rows(writer, step):
                _gather_longer_rows(writer, step)
            elif _gathers_channels(writer, step):
                _gather(writer, step, step.inputs[0], step.outputs[0])
            else:
                result.append(step)
    return result


def _widens_int32(writer: Writer, step: Step, is_read: bool) -> bool:
    """Whether it dequantises 32 bits outside a group, which only a bias that a node reads is in.

    onnxruntime would copy such a dequantiser past a repair's Reshape, with a quantiser to 8 bits.
    """
    if Trait.DEQUANTIZES not in step.traits or attribute(step, "block_size", 0):
        return False
    given = [x for x in step.facts[:2] if isinstance(x, Tensor)]
    if [x.dtype for x in given] != [INT32, FLOAT32]:
        return False
    x, scale = given
    if x.rank > 1:  # It may have the shape of a Gemm's bias.
        is_read = is_read and writer.is_stored(step.inputs[0])
    broadcasts = x.rank <= 1 or scale.shape in ((), (1,))
    is_centred = not any(step.inputs[2:]) or writer.number(step.inputs[2]) == 0
    is_plain = is_centred and not attribute(step, "output_dtype", 0)
    return is_plain and broadcasts and scale.rank <= min(x.rank, 1) and not is_read


def _multiply(writer: Writer, step: Step) -> None:
    """Dequantise with a product, since providers take 32 bits only within a group.

    A norm that is taken apart has no group. onnxruntime folds this product. It is computed in
    doubles, so that an NPU cannot take it in half precision if it is not folded.
    """
    wide = [writer.add(step, "Cast", name, to=TensorProto.DOUBLE) for name in step.inputs[:2]]
    product = writer.add(step, "Mul", *wide)
    writer.add(step, "Cast", product, result=step.outputs[0], to=TensorProto.FLOAT)


def _sliced_weights(writer: Writer, step: Step) -> Step | None:
    """The dequantiser of weights that a repair slices, if it can come after the slice.

    The slice is then folded. OpenVINO's recurrent layers refuse weights that are not constant.
    """
    maker = writer.makers.get(step.inputs[0]) if step.repair and step.op == "Slice" else None
    return maker if maker and writer.is_stored(step.inputs[0]) and writer.grid_of(maker) else None


def _gathered(step: Step) -> Tensor | None:
    """The data of a Gather of floats."""
    x = step.facts[0] if (step.domain, step.op) == ("", "Gather") and step.facts else None
    return x if isinstance(x, Tensor) and x.is_float else None


def _has_risky_rows(writer: Writer, step: Step) -> bool:
    if not (writer.target.integer_groups and (x := _gathered(step))) or writer.opset < 11:
        return False
    if writer.is_stored(step.inputs[0]):
        return False
    row, indices = x.shape[x.axis(attribute(step, "axis", 0)) + 1 :], step.facts[1]
    is_many = not isinstance(indices, Tensor) or writer.count(indices.shape) > _MOST_SAFE_INDICES
    return is_many and writer.count(row) in _MISGATHERED_ROWS


def _gather_longer_rows(writer: Writer, step: Step) -> None:
    """Gather with a longer last axis. At an odd length of 3 or more, no row has a risky size."""
    x, data = step.inputs[0], _gathered(step)
    assert data
    extra = [writer.add_slice(step, x, end=1)] * (1 + writer.count(data.shape[-1:]) % 2)
    longer = _gather(writer, step, writer.add(step, "Concat", x, *extra, axis=-1))
    writer.add_slice(step, longer, end=-len(extra), result=step.outputs[0])


def _gathers_channels(writer: Writer, step: Step) -> bool:
    is_ours = step.origin.op != step.op or step.repair
    if not (x := _gathered(step)) or not is_ours or writer.rescales:
        return False
    return x.axis(attribute(step, "axis", 0)) == min(x.rank - 1, 1)


def _gather(writer: Writer, step: Step, x: str, result: str = "") -> str:
    """A Gather, with one more axis in front if it gathers channels.

    Without that axis, OpenVINO crashes if indices that are not constant gather what a Concat of
    channels made.
    """
    indices, axis = step.inputs[1], attribute(step, "axis", 0)
    if not _gathers_channels(writer, step):
        return writer.add(step, "Gather", x, indices, result=result, axis=axis)
    lifted = writer.add_with_axes(step, "Unsqueeze", x, 0, since=13)
    gathered = writer.add(step, "Gather", lifted, indices, axis=axis + (axis >= 0))
    return writer.add_with_axes(step, "Squeeze", gathered, 0, since=13, result=result)
