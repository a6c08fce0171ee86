"""A plan as JSON, and back.

A record is an object with the names of its fields, and reading follows the fields' annotations.
So the text can only fill in the classes of a plan, and a wrong type in it is an error.

A size is a number, or `{"sum": [[coefficient, atom, ...], ...]}`. Its atoms are numbers in a table,
which keeps a formula that many others contain from being written again for each.
"""

import dataclasses
import json
import math
import typing
from collections.abc import Mapping
from fractions import Fraction
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar

import numpy as np

from dynshape._plan.values import dtype_named
from dynshape._signals import unless_signalled
from dynshape._sizes import Atom, Call, Expr, Kind, Variable, polynomial
from dynshape._sizes.functions import FUNCTIONS

VERSION = 1

_DAMAGE = (ValueError, TypeError, LookupError, ArithmeticError, RecursionError)

Record = TypeVar("Record")


class CodecError(ValueError):
    """The text is not a plan that this version can read."""


def encode(record: object, kind: type) -> str:
    """The fields that `kind` declares. Those of a subclass are left out."""
    writer = _Writer()
    body = writer.write(record, kind)
    document = {"version": VERSION, "atoms": writer.atoms, "data": body}
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def decode(text: str | bytes, kind: type[Record]) -> Record:
    try:
        document = json.loads(text)
        if (version := document["version"]) != VERSION:
            raise ValueError(f"it has version {version!r}, and this dynshape reads {VERSION}")
        record: Record = _Reader(document["atoms"]).read(document["data"], kind)
    except unless_signalled(*_DAMAGE) as error:
        raise CodecError(f"The plan cannot be read: {error}") from error
    return record


def to_data(record: object, kind: type) -> Any:
    """A record that holds no sizes, as the lists and dicts of JSON."""
    return _Writer().write(record, kind)


def from_data(data: Any, kind: type[Record]) -> Record:
    try:
        record: Record = _Reader([]).read(data, kind)
    except unless_signalled(*_DAMAGE) as error:
        raise CodecError(f"Its {kind.__name__} cannot be read: {error}") from error
    return record


@cache
def _fields(kind: type) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    """A type such as `tuple[int, ...]`, as `tuple` and its arguments."""
    origin = typing.get_origin(kind) or kind
    return UnionType if origin is typing.Union else origin, typing.get_args(kind)


def _item_kinds(origin: Any, arguments: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return arguments if origin is tuple and ... not in arguments else arguments[:1] * count


class _Writer:
    def __init__(self) -> None:
        self.atoms: list[Any] = []
        self._numbers: dict[Atom, int] = {}

    def write(self, value: Any, kind: Any) -> Any:
        origin, arguments = _parts(kind)
        if value is None or kind is Any or isinstance(value, str):
            return value
        if isinstance(value, Expr | Fraction | int | float | np.generic):
            return self._number(value, origin)
        if origin is UnionType:
            if len(options := [each for each in arguments if each is not NoneType]) == 1:
                return self.write(value, options[0])
            chosen = next(each for each in options if isinstance(value, each))
            return {"kind": chosen.__name__, **self.write(value, chosen)}
        if origin is np.dtype:
            return value.name
        if origin is np.ndarray:
            elements = [self._number(each, None) for each in value.ravel().tolist()]
            return {"dtype": value.dtype.name, "shape": value.shape, "elements": elements}
        if dataclasses.is_dataclass(origin):
            return {n: self.write(getattr(value, n), own) for n, own in _fields(kind).items()}
        if isinstance(value, Mapping):
            return {name: self.write(each, arguments[1]) for name, each in value.items()}
        items = sorted(value) if origin is frozenset else list(value)
        kinds = _item_kinds(origin, arguments, len(items))
        return [self.write(*pair) for pair in zip(items, kinds, strict=True)]

    def _number(self, value: Any, origin: Any) -> Any:
        if isinstance(value, Expr):
            return {"sum": [[int(n), *map(self._atom, atoms)] for atoms, n in value.terms]}
        if isinstance(value, Fraction):
            return {"ratio": [value.numerator, value.denominator]}
        if isinstance(value, float | np.floating):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        return bool(value) if origin is bool else int(value)

    def _atom(self, atom: Atom) -> int:
        if atom not in self._numbers:
            if isinstance(atom, Variable):
                self.atoms.append({"dim": atom.name, "kind": atom.kind.value})
            else:
                assert isinstance(atom, Call)
                arguments = [self._number(each, None) for each in atom.args]
                self.atoms.append({"call": atom.function, "of": arguments})
            self._numbers[atom] = len(self.atoms) - 1
        return self._numbers[atom]


class _Reader:
    def __init__(self, atoms: list[Any]) -> None:
        self._atoms: list[Atom] = []
        for atom in atoms:
            if "dim" in atom:
                self._atoms.append(Variable(_checked(atom["dim"], str), Kind(atom["kind"])))
            elif atom["call"] in FUNCTIONS:
                self._atoms.append(Call(atom["call"], *map(self._number, atom["of"])))
            else:
                raise ValueError(f"a size calls {atom['call']!r}, which is no function")

    def read(self, data: Any, kind: Any) -> Any:
        origin, arguments = _parts(kind)
        if kind is Any:
            return data
        if origin is UnionType:
            return self._either(data, arguments)
        if origin is Literal:
            return arguments[arguments.index(data)]
        if origin in (str, bool):
            return _checked(data, origin)
        if origin in (int, float, Expr, Fraction):
            return _checked(self._number(data), origin)
        if origin is np.dtype:
            return dtype_named(_checked(data, str))
        if origin is np.ndarray:
            elements = [self._number(each) for each in data["elements"]]
            return np.array(elements, dtype_named(data["dtype"])).reshape(data["shape"])
        if dataclasses.is_dataclass(origin):
            # A field that a later release adds has a default, so earlier plans still read.
            fields, given = _fields(kind), _checked(data, dict)
            if unknown := given.keys() - fields.keys():
                raise ValueError(f"{kind.__name__} has no field {min(unknown)!r}")
            return kind(**{name: self.read(each, fields[name]) for name, each in given.items()})
        if issubclass(origin, Mapping):
            return {n: self.read(each, arguments[1]) for n, each in _checked(data, dict).items()}
        kinds = _item_kinds(origin, arguments, len(_checked(data, list)))
        items = (self.read(*pair) for pair in zip(data, kinds, strict=True))
        return origin(items) if origin in (list, frozenset) else tuple(items)

    def _either(self, data: Any, arguments: tuple[Any, ...]) -> Any:
        options = [each for each in arguments if each is not NoneType]
        if data is None and NoneType in arguments:
            return None
        if len(options) == 1:
            return self.read(data, options[0])
        if not dataclasses.is_dataclass(options[0]):
            return _checked(data if isinstance(data, str) else self._number(data), *options)
        fields = dict(_checked(data, dict))
        chosen = {each.__name__: each for each in options}[fields.pop("kind")]
        return self.read(fields, chosen)

    def _number(self, data: Any) -> Any:
        match data:
            case {"sum": list(terms)}:
                return polynomial(
                    {
                        tuple(self._atoms[number] for number in atoms): _checked(coefficient, int)
                        for coefficient, *atoms in terms
                    }
                )
            case {"ratio": [int(numerator), int(denominator)]}:
                return Fraction(numerator, denominator)
            case {"float": str(text)}:
                return float(text)
        return _checked(data, int, float)


def _checked(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        expected = " or ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{value!r:.40} is no {expected}")
    return value
