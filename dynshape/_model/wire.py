"""Reading and writing a model around its weights, in protobuf's wire format.

Going through protobuf would copy every weight two or three times. Both directions rest on one
property of the format: two messages, one after the other, parse as their merge.
"""

from collections.abc import Iterable

from onnx import GraphProto, ModelProto, TensorProto

from dynshape._model.storage import Extent
from dynshape._wire import DELIMITED, Field, fields


def skim(file: Extent, limit: int) -> tuple[ModelProto, dict[int, Extent]]:
    """The model, less the raw data of main-graph initializers that is over `limit` bytes.

    That data is returned by the initializer's position.
    """
    data = file.view()
    model = ModelProto()
    skipped = {}
    for graph in _merge_except(model, data, 0, len(data), ModelProto.GRAPH_FIELD_NUMBER):
        model.graph.SetInParent()
        for initializer in _merge_except(
            model.graph, data, graph.payload, graph.end, GraphProto.INITIALIZER_FIELD_NUMBER
        ):
            tensor = model.graph.initializer.add()
            raws = _merge_except(
                tensor,
                data,
                initializer.payload,
                initializer.end,
                TensorProto.RAW_DATA_FIELD_NUMBER,
            )
            for raw in raws[-1:]:
                if (length := raw.end - raw.payload) > limit:
                    skipped[len(model.graph.initializer) - 1] = file.part(raw.payload, length)
                else:
                    tensor.raw_data = bytes(data[raw.payload : raw.end])
    return model, skipped


def join(model: ModelProto, initializers: Iterable[tuple[TensorProto, memoryview]]) -> bytes:
    """`model` with more initializers, each given as a tensor without data, and its raw data."""
    graph: list[bytes | memoryview] = []
    for tensor, data in initializers:
        raw = _delimited(TensorProto.RAW_DATA_FIELD_NUMBER, [data])
        graph += _delimited(GraphProto.INITIALIZER_FIELD_NUMBER, [tensor.SerializeToString(), *raw])
    return b"".join([model.SerializeToString(), *_delimited(ModelProto.GRAPH_FIELD_NUMBER, graph)])


def _delimited(number: int, parts: list[bytes | memoryview]) -> list[bytes | memoryview]:
    header = bytearray([number << 3 | DELIMITED])
    length = sum(map(len, parts))
    while length >= 0x80:
        header.append(length & 0x7F | 0x80)
        length >>= 7
    return [bytes([*header, length]), *parts]


def _merge_except(
    message: ModelProto | GraphProto | TensorProto,
    data: memoryview,
    start: int,
    end: int,
    number: int,
) -> list[Field]:
    """Parse `data[start:end]` into `message`, and return the fields with `number` unparsed."""
    left_out = [field for field in fields(data, start, end) if field.is_delimited(number)]
    starts = [start, *(field.end for field in left_out)]
    ends = [*(field.start for field in left_out), end]
    message.MergeFromString(b"".join(data[a:b] for a, b in zip(starts, ends, strict=True)))
    return left_out
