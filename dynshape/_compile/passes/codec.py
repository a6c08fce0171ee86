"""An analysis as JSON, and back. It follows the dataclasses' fields, and so needs no upkeep.

The text is a table of rows `[kind, *parts]`. A part is a plain value, or `[n]` for the object of an
earlier row, so what was one object comes back as one. Reading sets fields, and calls no code that
the text names.
"""

import base64
import dataclasses
import json
import sys
from collections.abc import Callable
from enum import Enum
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError, Message

from dynshape._sizes.expr import Call, Expr, Variable

_VERSION = 1
_PACKAGES = ("dynshape._compile.", "dynshape._config.target", "dynshape._sizes.")
_LEFT_OUT = "refill"  # A function, of use only while the graph is walked.
_IMMUTABLE = (tuple, frozenset, Expr, np.dtype)


class CodecError(ValueError):
    pass


def encode(value: object) -> str:
    writer = _Writer()
    root = writer.part(value)
    return json.dumps(
        {"version": _VERSION, "rows": writer.rows, "root": root}, separators=(",", ":")
    )


def decode(text: str) -> Any:
    made: list[Any] = []
    try:
        document = json.loads(text)
        if document["version"] != _VERSION:
            raise ValueError("it has another version")
        for kind, *parts in (*document["rows"], ["list", document["root"]]):
            made.append(_maker(kind)(*[made[p[0]] if type(p) is list else p for p in parts]))
    except (ValueError, TypeError, LookupError, AttributeError, DecodeError) as error:
        raise CodecError(f"This is no analysis: {error}") from error
    return made[-1][0]


class _Writer:
    def __init__(self) -> None:
        self.rows: list[list[Any]] = []
        self._known: dict[int, tuple[list[int], object]] = {}  # It keeps each id in use.
        self._equal: dict[str, list[int]] = {}

    def part(self, value: object) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if id(value) not in self._known:
            kind, *parts = _taken_apart(value)
            row, place = [kind, *map(self.part, parts)], None
            if isinstance(value, _IMMUTABLE) or _is_frozen_value(value):
                place = self._equal.setdefault(repr(row), [len(self.rows)])
            if place is None or place == [len(self.rows)]:
                place = [len(self.rows)]
                self.rows.append(row)
            self._known[id(value)] = place, value
        return self._known[id(value)][0]


def _is_frozen_value(value: object) -> bool:
    form = getattr(value, "__dataclass_params__", None)
    return bool(form and form.frozen and form.eq)


def _taken_apart(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind in (list, tuple):
        return kind.__name__, *value
    if kind in (set, frozenset):
        return kind.__name__, *sorted(value, key=repr)
    match value:
        case dict() if kind is dict:
            return "dict", *(part for pair in value.items() for part in pair)
        case bytes():
            return "bytes", base64.b64encode(value).decode()
        case Fraction():
            return "fraction", value.numerator, value.denominator
        case np.dtype():
            return "dtype", value.str if value.kind in "SU" else value.name
        case np.ndarray() if value.dtype.hasobject:
            return "objects", value.shape, *value.flat
        case np.ndarray() | np.generic():
            form = "array" if kind is np.ndarray else "scalar"
            return form, value.dtype, value.shape, value.tobytes()
        case Message():
            return "message", kind.__name__, value.SerializeToString(deterministic=True)
        case Expr():
            return "expr", value.terms
        case Variable():
            return "variable", value.name, value.kind
        case Call():
            return "call", value.function, *value.args
    name = f"{kind.__module__}:{kind.__qualname__}"
    if name.startswith(_PACKAGES):
        if isinstance(value, Enum):
            return name, value.value
        if isinstance(value, tuple):
            return name, *value
        if dataclasses.is_dataclass(value):
            names = (each.name for each in dataclasses.fields(value))
            return name, *(None if each == _LEFT_OUT else getattr(value, each) for each in names)
    raise CodecError(f"An analysis cannot hold a {name}.")


def _objects(shape: tuple[int, ...], *elements: object) -> Any:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


def _array(dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> Any:
    return np.frombuffer(data, dtype).reshape(shape).copy()


_MAKERS: dict[str, Callable[..., Any]] = {
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "set": lambda *items: set(items),
    "frozenset": lambda *items: frozenset(items),
    "dict": lambda *parts: dict(zip(parts[::2], parts[1::2], strict=True)),
    "bytes": base64.b64decode,
    "fraction": Fraction,
    "dtype": np.dtype,
    "objects": _objects,
    "array": _array,
    "scalar": lambda *parts: _array(*parts)[()],
    "message": lambda name, data: getattr(onnx, name).FromString(data),
    "expr": Expr,
    "variable": Variable,
    "call": Call,
}


@cache
def _maker(name: str) -> Callable[..., Any]:
    if name in _MAKERS:
        return _MAKERS[name]
    module, _, attribute = name.partition(":")
    kind: Any = getattr(sys.modules[module], attribute) if name.startswith(_PACKAGES) else None
    if issubclass(kind, Enum):
        return kind  # type: ignore[no-any-return]
    if issubclass(kind, tuple):
        return lambda *items: tuple.__new__(kind, items)
    fields = [each.name for each in dataclasses.fields(kind)]

    def make(*values: object) -> object:
        made = object.__new__(kind)
        for field, value in zip(fields, values, strict=True):
            object.__setattr__(made, field, value)
        return made

    return make
