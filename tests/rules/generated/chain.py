"""A random graph: the nodes of the generators, each reading what the earlier ones made."""

import numpy as np
from onnx import helper, numpy_helper

from dynshape._compile.ir.builder import Builder, stored
from dynshape._compile.ir.facts import Tensor, axes_of
from dynshape._compile.ir.inference import reads
from dynshape._compile.passes.walk import Walk
from dynshape._config.target import Target
from dynshape._sizes import Point, all_dims, dim
from tests.rules.generated.draft import DIMS, Draft, Misfit, Value
from tests.rules.generated.runner import blaming_onnxruntime
from tests.rules.harness import REJECTIONS, plain

_MOST_ELEMENTS, _MOST_MAGNITUDE = 3000, 3000


class Chain(Draft):
    """onnxruntime runs each move on one request, and so vouches for it.

    The rules say what sizes its results have. That only steers the draw: the trial checks them.
    """

    def __init__(self, draw, opsets):
        super().__init__(draw, opsets)
        self._samples, self._facts, self._rng = {}, {}, np.random.default_rng(0)
        self._walk = Walk(Builder(self.opsets, (), Target(), self.bucket), self._facts)
        self._is_first, self.preferred = False, None  # A type to use wherever it is allowed.

    def attempt(self, move):
        """Make a move, or leave the graph as it was. Returns whether it was made."""
        lists, tables = (self.nodes, self.constants), (self.inputs, self.dims, self.opsets)
        lengths, self._is_first = [len(each) for each in (*lists, *tables)], True
        may_answer_refusals = self.may_answer_refusals
        try:
            move(self)
            self._vet(self.nodes[lengths[0] :], self.constants[lengths[1] :])
        except Misfit:
            for each, length in zip((*lists, *tables), lengths, strict=True):
                while len(each) > length:
                    each.popitem() if isinstance(each, dict) else each.pop()
            self.may_answer_refusals = may_answer_refusals
            return False
        return True

    def dtype_of(self, index):
        dtype, last = super().dtype_of(index), self.values[-1].dtype if self.values else None
        allowed = self.allowed_dtypes(index)
        if self.preferred is not None and self.preferred in allowed:
            return self.preferred
        return (
            last if index == 0 and self.values and last in allowed and self.chance(0.8) else dtype
        )

    def size(self):
        known = [s for x in self.values[-2:] for s in x.shape if all_dims([s]) <= set(DIMS)]
        return self.choice(*known) if known and self.chance() else super().size()

    def tensor(self, shape=None, dtype=None, *, rank=(0, 4), within=None, values=None):
        """A recent value if one fits. Else a new one, with an earlier one added if that fits."""
        dtype = np.dtype(dtype or self.dtype)
        self.require(all_dims(within or ()) <= set(DIMS))
        if within or values or not (self._is_first or self.chance()):
            return super().tensor(shape, dtype, rank=rank, within=within, values=values)
        self._is_first = False

        def fits(x):
            if shape is None:
                return rank[0] <= x.rank <= rank[1]
            pairs = zip(shape, x.shape, strict=False)
            return len(shape) == x.rank and all(a is None or a == b for a, b in pairs)

        if x := self.recent(lambda x: x.dtype == dtype and fits(x)):
            return x
        y = super().tensor(shape, dtype, rank=rank)
        x = dtype.kind == "f" and self.recent(lambda x: x.dtype == dtype and _broadcasts(x, y))
        return self.add("Add", y, x) if x else y

    def recent(self, fits):
        fitting = [x for x in reversed(self.values) if fits(x)]
        last = len(fitting) - 1
        return fitting[min(self.integer(0, last), self.integer(0, last))] if fitting else None

    def _vet(self, nodes, constants):
        fresh = [x for x in self.inputs if x.name not in self._samples]
        self.require(all(np.prod([*map(Point(self.bucket), x.shape)]) < 20_000 for x in fresh))
        try:
            samples = self._samples | self.feeds(self.bucket, self._rng, fresh)
        except KeyError:  # Its values are drawn within a size that the data decides.
            raise Misfit from None
        samples |= self._run(nodes, samples)
        for x in fresh:
            self._facts[x.name] = Tensor(x.name, x.dtype, axes_of(x.shape))
        for tensor in constants:
            self._facts[tensor.name] = stored(tensor, lambda t=tensor: numpy_helper.to_array(t))
        for node in nodes:
            if self._walk.visit(node) or not all(self._is_known(name) for name in node.output):
                self._walk.as_it_is(node, lambda name, axis: dim(f"{name}:{axis}"))
        self._samples, read = samples, {name for node in nodes for name in reads(node)}
        for name in (name for node in nodes for name in node.output if name not in read):
            if name in samples and self._is_known(name) and self._is_usable(samples[name]):
                self.values.append(Value(name, samples[name].dtype, self._facts[name].shape))

    def _run(self, nodes, samples):
        made = [name for node in nodes for name in node.output if name[:1] not in ("", "_")]
        feeds = {name: samples[name] for n in nodes for name in reads(n) if name in samples}
        model = self.model(made, nodes)
        del model.graph.input[:]
        for name, x in feeds.items():
            kind = helper.np_dtype_to_tensor_dtype(x.dtype)
            model.graph.input.append(helper.make_tensor_value_info(name, kind, [None] * x.ndim))
        try:
            with blaming_onnxruntime():
                results = plain(model, optimized=False)(feeds)
        except REJECTIONS:
            raise Misfit from None
        self.require(results and all(np.size(y) <= 20_000 for y in _arrays(results).values()))
        return _arrays(results)

    def _is_known(self, name):
        return not name or isinstance(self._facts.get(name), Tensor)

    def _is_usable(self, array):
        """Larger numbers overflow, and little can be checked of what follows a NaN."""
        if array.size > _MOST_ELEMENTS or array.ndim > 5 or array.dtype.kind == "O":
            return array.size <= _MOST_ELEMENTS and array.ndim <= 5
        finite = np.isfinite(array)
        tame = np.abs(array[finite].astype(float)).max(initial=0) < _MOST_MAGNITUDE
        return tame and ((array.size and finite.all()) or self.chance(0.1))


def _arrays(results):
    return {name: y for name, y in results.items() if isinstance(y, np.ndarray)}


def _broadcasts(x, y):
    pairs = zip(x.shape[::-1], y.shape[::-1], strict=False)
    return x.rank <= y.rank and all(a in (1, b) for a, b in pairs)
