"""The fields of a protobuf message, found without parsing or copying what they hold."""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _FIXED64, DELIMITED, _FIXED32 = 0, 1, 2, 5


class WireError(ValueError):
    """The bytes are no protobuf message."""


class Field(NamedTuple):
    tag: int
    start: int
    payload: int
    end: int

    def is_delimited(self, number: int) -> bool:
        return self.tag == number << 3 | DELIMITED


def fields(data: memoryview, position: int, end: int) -> Iterator[Field]:
    while position < end:
        start = position
        tag, payload = varint(data, position, end)
        kind = tag & 7
        if kind == _VARINT:
            _, position = varint(data, payload, end)
        elif kind == DELIMITED:
            length, payload = varint(data, payload, end)
            position = payload + length
        elif kind in (_FIXED32, _FIXED64):
            position = payload + (4 if kind == _FIXED32 else 8)
        else:
            raise WireError(f"byte {start} does not start a field")
        if position > end:
            raise WireError(f"the field at byte {start} is cut short")
        yield Field(tag, start, payload, position)


def varint(data: memoryview, start: int, end: int) -> tuple[int, int]:
    value = 0
    for position in range(start, min(end, start + 10)):
        value |= (data[position] & 0x7F) << 7 * (position - start)
        if data[position] < 0x80:
            return value, position + 1
    raise WireError(f"the number at byte {start} does not end")
