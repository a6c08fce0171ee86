"""Other forms for two kinds of repair step, which providers cannot compile in a quantised graph."""

from collections.abc import Sequence

from onnx import TensorProto

from dynshape._compile.ir.facts import FLOAT32, INT32, Tensor
from dynshape._compile.ir.program import Step
from dynshape._compile.ir.registry import Trait
from dynshape._compile.rules.qdq.grids import attribute
from dynshape._compile.rules.qdq.writer import Writer


def detoured(writer: Writer, steps: Sequence[Step]) -> list[Step]:
    read_by_nodes = {name for step in steps if step.op == step.origin.op for name in step.inputs}
    with writer.collecting() as result:
        for step in steps:
            if _is_bias(writer, step) and step.outputs[0] not in read_by_nodes:
                _multiply(writer, step)
            elif _gathers_channels(writer, step) and not writer.rescales:
                _gather_behind_new_axis(writer, step)
            else:
                result.append(step)
    return result


def _is_bias(writer: Writer, step: Step) -> bool:
    if Trait.DEQUANTIZES not in step.traits or attribute(step, "block_size", 0):
        return False
    forms = [(x.dtype, x.rank <= 1) for x in step.facts[:2] if isinstance(x, Tensor)]
    is_centred = not any(step.inputs[2:]) or writer.number(step.inputs[2]) == 0
    is_plain = is_centred and not attribute(step, "output_dtype", 0)
    return is_plain and forms == [(INT32, True), (FLOAT32, True)]


def _multiply(writer: Writer, step: Step) -> None:
    """Providers dequantise 32 bits only in a group, and a norm that is taken apart has none.

    onnxruntime folds this product. It is of doubles so that, unfolded, no NPU takes it as halves.
    """
    wide = [writer.add(step, "Cast", name, to=TensorProto.DOUBLE) for name in step.inputs[:2]]
    product = writer.add(step, "Mul", *wide)
    writer.add(step, "Cast", product, result=step.outputs[0], to=TensorProto.FLOAT)


def _gathers_channels(writer: Writer, step: Step) -> bool:
    x = step.facts[0] if (step.domain, step.op) == ("", "Gather") and step.facts else None
    if not (isinstance(x, Tensor) and x.is_float) or (
        step.origin.op == step.op and not step.repair
    ):
        return False
    return x.axis(attribute(step, "axis", 0)) == min(x.rank - 1, 1)


def _gather_behind_new_axis(writer: Writer, step: Step) -> None:
    """OpenVINO crashes if indices that are not constant gather what a Concat of channels made."""
    (x, indices), axis = step.inputs, attribute(step, "axis", 0)
    lifted = writer.add_with_axes(step, "Unsqueeze", x, 0, since=13)
    gathered = writer.add(step, "Gather", lifted, indices, axis=axis + (axis >= 0))
    writer.add_with_axes(step, "Squeeze", gathered, 0, since=13, result=step.outputs[0])
