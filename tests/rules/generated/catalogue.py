"""Every version of every operator that a rule accepts, and the generators of their nodes."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
from onnx import TensorProto, helper
from onnxruntime.capi import _pybind_state as runtime

from dynshape._compile import rules  # noqa: F401  Importing them enrols them.
from dynshape._compile.ir.facts import is_native
from dynshape._compile.ir.registry import NEWEST, all_rules, operator

GENERATORS = defaultdict(list)

# OpenVINO's wheel crashes when it is asked for its kernels.
_LISTS_KERNELS = "OpenVINOExecutionProvider" not in runtime.get_available_providers()
_COMMON_TYPES = {f"tensor({name})" for name in ("float", "int64", "int32", "uint8", "bool")}


def generates(*ops, domain=""):
    """Enrol `function(g)`, which adds one node of `g.op` to the draft `g`."""

    def enrol(function):
        for op in ops:
            GENERATORS[domain, op].append(function)
        return function

    return enrol


@dataclass(frozen=True)
class Version:
    """An operator as the same rule and the same schema have it, in these opsets."""

    domain: str
    op: str
    opsets: tuple[int, ...]

    def __str__(self):
        return f"{self.domain}.{self.op}-{self.opsets[0]}".lstrip(".")

    @property
    def generators(self):
        return GENERATORS.get((self.domain, self.op), [])


@cache
def versions():
    opsets = defaultdict(list)
    for domain, op in sorted({(rule.domain, rule.op) for rule in all_rules()}):
        for opset in range(1, NEWEST[domain] + 1):
            if (found := operator(domain, op, opset)).rule:
                since = found.schema and found.schema.since_version
                opsets[domain, op, found.rule.since, since].append(opset)
    return [Version(domain, op, tuple(each)) for (domain, op, *_), each in opsets.items()]


def family_of(generator):
    return generator.__module__.rpartition(".")[2]


def chosen(words):
    """The versions with a generator whose family, operator or full name is one of `words`."""

    def names(version):
        return {version.op, str(version), *map(family_of, version.generators)}

    return [v for v in versions() if v.generators and (not words or names(v) & set(words))]


@cache
def schema(domain, op, opset):
    """ONNX's, or onnxruntime's for its own operators."""
    return operator(domain, op, opset).schema or _runtime_schemas().get((domain, op))


@cache
def dtypes(domain, op, opset, index):
    """The types of an input that numpy has, and that onnxruntime has a kernel for."""
    own = schema(domain, op, opset)
    if index >= len(own.inputs):
        return [np.dtype(np.float32)]
    formal, names = own.inputs[index], set()
    variable = getattr(formal, "type_str", None) or formal.typeStr
    if not _LISTS_KERNELS:
        names = _COMMON_TYPES & {*formal.types}
    for kernel in _kernels()[domain, op] if _LISTS_KERNELS else ():
        if kernel.version_range[0] <= own.since_version <= kernel.version_range[1]:
            names.update(kernel.type_constraints.get(variable, formal.types))
    if "tensor(float)" in names:
        names.add("tensor(float16)")  # It computes those in single precision.
    names = sorted(name for name in formal.types if name in names or not names)
    kinds = [TensorProto.DataType.Value(n[7:-1].upper()) for n in names if n.startswith("tensor")]
    every = (np.dtype(helper.tensor_dtype_to_np_dtype(kind)) for kind in kinds)
    return [each for each in every if is_native(each) or each.kind == "O"] or [np.dtype(np.float32)]


@cache
def _runtime_schemas():
    return {(each.domain, each.name): each for each in runtime.get_all_operator_schema()}


@cache
def _kernels():
    kernels = defaultdict(list)
    for kernel in runtime.get_all_opkernel_def():
        kernels[kernel.domain, kernel.op_name].append(kernel)
    return kernels
