"""Changes to a finished graph, for forms that QNN misreads at some shapes with no error.

Its emulator showed each of them in a bucket, where the model frozen at a request's sizes is right.
"""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import (
    GraphProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from dynshape._compile.ir.inference import reads
from dynshape._compile.planning.editing import Editor, Insert, replace_nodes
from dynshape._compile.planning.off_device import einsum_terms
from dynshape._plan.values import LARGEST_HALF

_WIDE = {TensorProto.INT16, TensorProto.UINT16}
_LARGEST_DIVISOR = 2**14  # Its reciprocal is the least normal half.
# QNN leaves these to the CPU in signed 16-bit integers. In unsigned ones it rounds the second
# factor of a product to 8 bits, and gives a HardSigmoid's result a scale of its own.
_BETTER_SIGNED = {"Conv", "ConvTranspose", "Einsum", "Gemm", "HardSigmoid", "MatMul"}
_SPREADING = {"Add", "Expand", "Mul", "Sum"}  # QNN runs an Expand as a Mul.
# QNN hands no rearranged tensor on through these, or through a convolution with a window.
_RESTORING = {"Equal", "Greater", "Less", "Softmax"}
_SQUARING = {"Pow", "RMSNormalization", "SimplifiedLayerNormalization"}
_VIEWS = {"DequantizeLinear", "Identity", "QuantizeLinear", "Reshape", "Squeeze", "Unsqueeze"}


class Misreads(Editor):
    def avoid_all(self) -> None:
        graph, count = self._model.graph, len(self._model.graph.node)
        self.scale_divisors()  # First, since QNN may misread its Where and its Mul like any other.
        if len(graph.node) > count:
            del self._shapes, self._types
        self.expand_choices()
        self.expand_factors(graph)
        self.keep_rows(graph)
        self.flatten_rms_norms()
        self.fold_tanhs()
        self.turn_pools()
        self.flatten_indices(graph)
        self.drop_signs()

    def drop_signs(self) -> None:
        """QNN shifts signed 16-bit integers by half their range, in a Reshape of rank 5.

        A zero point that is moved as far gives the same floats, by way of unsigned integers.
        """
        graph, moved = self._model.graph, dict[str, str]()
        points = {x.name: x for x in graph.initializer if x.data_type == TensorProto.INT16}
        if not points or all(len(shape) != 5 for shape in self._shapes.values()):
            return
        points = {name: x for name, x in points.items() if x.data_location != x.EXTERNAL}
        ends = [n for n in graph.node if len(n.input) == 3 and n.input[2] in points]
        makers = [n for n in ends if n.op_type == "QuantizeLinear"]
        readers = [n for n in ends if n.op_type == "DequantizeLinear"]
        uses = Counter(name for node in graph.node for name in reads(node))
        uses.update(y.name for y in graph.output)
        uses.subtract(node.input[0] for node in readers)
        typed = {n.output[0] for n in makers if any(a.name == "output_dtype" for a in n.attribute)}
        inner = {n.output[0] for n in makers if not uses[n.output[0]]} - typed
        self._keep_signs({n.output[0]: n for n in readers if n.input[0] in inner})
        for node in (n for n in graph.node if not inner.isdisjoint([*n.input, *n.output])):
            if (name := node.input[2]) not in moved:
                values = numpy_helper.to_array(points[name]).astype(np.int32) + 2**15
                moved[name] = self._constant(graph, name, values, np.uint16)
            node.input[2] = moved[name]

    def flatten_indices(self, graph: GraphProto) -> None:
        """Gather by a vector along the last axis, or into five axes.

        Otherwise QNN misreads large tensors in the first case, and may fail in the second.
        """
        nodes = []
        for body in self._padded(graph.node):
            self.flatten_indices(body)
        for node in graph.node:
            nodes.append(node)
            if node.op_type != "Gather" or node.domain:
                continue
            x, indices = (self._shapes.get(name, [0]) for name in node.input)
            axis = next((each.i for each in node.attribute), 0) % max(len(x), 1)
            sizes = [*x[:axis], *indices, *x[axis + 1 :]]
            if (axis == len(x) - 1 or len(sizes) == 5) and all([*x, *indices]) and len(indices) > 1:
                flat, found = self._name(node.input[1]), self._name(node.output[0])
                nodes.insert(-1, self._shaped(graph, "Reshape", node.input[1], flat, [-1]))
                nodes.append(self._shaped(graph, "Reshape", found, node.output[0], sizes))
                node.input[1], node.output[0] = flat, found
        graph.ClearField("node")
        graph.node.extend(nodes)

    def expand_choices(self) -> None:
        """Expand the operands of each Where of rank 5, so that none is broadcast along axis 0.

        A lower rank is no way out: onnxruntime raises it to move a Transpose past the Where.
        """
        graph, shapes, nodes = self._model.graph, self._shapes, list[NodeProto]()
        for node in graph.node:
            own = [shapes.get(name, [0]) for name in node.input] if node.op_type == "Where" else []
            own = [[1] * (5 - len(shape)) + shape for shape in own]
            rows = max((shape[0] for shape in own), default=0)
            for index, (first, *rest) in enumerate(own):
                if first == 1 < rows and all(rest) and max(map(len, own)) == 5:
                    # QNN cannot expand booleans of rank 5.
                    steps = [Insert("Reshape", [[1, -1]]), Insert("Expand", [[rows, 1]])]
                    steps.append(Insert("Reshape", [[rows, *rest]]))
                    if (x := node.input[index]) in self._dequantizers and len(shapes[x]) == 5:
                        # Nor can it reshape signed 16-bit integers of that rank.
                        steps = [Insert("Concat", copies=rows, axis=0)]
                    node.input[index] = self._after(graph, nodes, x, *steps)
            nodes.append(node)
        replace_nodes(graph, nodes)

    def expand_factors(self, graph: GraphProto) -> None:
        """Expand the second factor of each product that has several matrices, but not one each.

        Examples are keys that all heads share, and positions that all rows share. QNN reads past
        their end if the first factor has 16 or 24 rows, though not if it has 13 or 17.
        """
        for body in self._padded(graph.node):
            self.expand_factors(body)
        nodes = list[NodeProto]()
        for node in graph.node:
            if (batch := self._batch(node)) and 0 not in (own := self._shapes[node.input[1]]):
                is_short = 1 < math.prod(own[:-2]) < math.prod(batch)
                # Weights in floats are read rightly, if only leading axes repeat them.
                rest = own[next((i for i, size in enumerate(own) if size > 1), 0) : -2]
                is_weight = node.input[1] in self._stored
                if is_short and not (is_weight and rest == batch[-len(rest) :]):
                    step = Insert("Expand", [sizes := [*batch, *own[-2:]]])
                    node.input[1] = self._after(graph, nodes, node.input[1], step)
                    self._shapes[node.input[1]] = sizes
                    if node.op_type == "Einsum":
                        a, b, y = einsum_terms(node)
                        node.attribute[0].s = f"{a},{y[:-2]}{b[-2:]}->{y}".encode()
            nodes.append(node)
        replace_nodes(graph, nodes)

    def keep_rows(self, graph: GraphProto) -> None:
        """Keep QNN from rearranging a tensor that reaches a norm, or a product that broadcasts.

        Those are then wrong in all rows but the first. It rearranges the results of a few nodes, if
        an axis of under 8 comes before a multiple of 8 (of 4, in 16-bit integers).
        """
        for body in self._padded(graph.node):
            self.keep_rows(body)
        reaching, widths, nodes = set[str](), [], list[NodeProto]()
        for node in reversed(graph.node):
            if self._misreads_rearranged(node):
                reaching.update(node.input)
                widths.append(self._shapes.get(node.input[0], [])[-1:])
            elif reaching.intersection(node.output) and not self._restores(node):
                reaching.update(node.input)
        for node in graph.node:
            y = self._shapes.get(node.output[0], []) if node.output[0] in reaching else []
            y = y if self._is_on_device(node) else []
            if len(y) > 2 and node.op_type in _SPREADING:
                self._repeat_operands(graph, nodes, node, widths)
            elif len(y) == 4 and node.op_type == "Conv":
                self._skip_lines(graph, nodes, node)
            nodes.append(node)
        replace_nodes(graph, nodes)

    def flatten_rms_norms(self) -> None:
        """QNN misreads a batch in an RMS norm of up to 32 channels, or of a quantised input.

        One matrix is safe. QNN also makes that norm of quantised nodes that start with a Pow, but
        not if the Pow reads a copy.
        """
        graph, nodes = self._model.graph, list[NodeProto]()
        direct = {x.name for x in graph.input}
        for node in graph.node:
            x = node.input[0] if node.input else ""
            if x in direct and node.op_type in _VIEWS:
                direct.add(node.output[0])
            shape = self._shapes.get(x, []) if node.op_type in _SQUARING else []
            is_grouped = x in self._dequantizers
            is_batch = math.prod(shape[:-2]) > 1 and all(shape)
            if is_batch and (shape[-1] <= 32 or (is_grouped and x in direct)):
                if node.op_type != "Pow" and self._is_plain_norm(node, shape):
                    for axis in (each for each in node.attribute if each.name == "axis"):
                        axis.i = -1
                    self._run_at(nodes, node, [-1, shape[-1]])
                    continue
                if node.op_type == "Pow" and is_grouped:
                    node.input[0] = self._after(graph, nodes, x, Insert("Max", copies=2))
            nodes.append(node)
        replace_nodes(graph, nodes)

    def fold_tanhs(self) -> None:
        """In 16-bit integers, QNN misplaces the elements of a Tanh of one matrix with 16 lines."""
        graph, nodes = self._model.graph, list[NodeProto]()
        for node in graph.node:
            maker = self._dequantizers.get(node.input[0]) if node.op_type == "Tanh" else None
            is_wide = maker and self._stored.get(maker.input[-1]) in _WIDE
            shape = self._shapes.get(node.input[0], []) if is_wide else []
            if 16 in shape and all(shape) and (1 in shape or len(shape) == 2):
                self._run_at(nodes, node, [8, 2, -1])
            else:
                nodes.append(node)
        replace_nodes(graph, nodes)

    def turn_pools(self) -> None:
        """QNN misreads the lower lines of a tall, narrow image in a sum of overlapping windows.

        It is right in 8-bit integers, for a window of 3 by 3, and for the same image on its side.
        """
        graph, nodes = self._model.graph, list[NodeProto]()
        for node in graph.node:
            is_pool = node.op_type in ("AveragePool", "LpPool")
            shape = self._shapes.get(node.input[0], []) if is_pool else []
            is_tall = len(shape) == 4 and all(shape) and 1 < shape[3] < min(shape[2], 16)
            maker = self._dequantizers.get(node.input[0]) if is_tall else None
            has_bytes = maker and self._stored.get(maker.input[-1]) not in _WIDE
            if is_tall and shape[2] > 12 and _slides_plainly(node) and not has_bytes:
                x, y = node.input[0], node.output[0]
                node.input[0], node.output[0] = self._name(x), self._name(y)
                next(each for each in node.attribute if each.name == "kernel_shape").ints.reverse()
                before, after = (
                    helper.make_node("Transpose", [a], [b], self._name(b), perm=[0, 1, 3, 2])
                    for a, b in ((x, node.input[0]), (node.output[0], y))
                )
                nodes += [before, node, after]
            else:
                nodes.append(node)
        replace_nodes(graph, nodes)

    def scale_divisors(self) -> None:
        """QNN takes the reciprocal of a large divisor for 0, unless that is a single number.

        A batch makes several of such a number. A root cannot be so large, and must stay as it is
        for its norm to be fused. To scale by a power of two changes no bit.
        """
        graph, nodes = self._model.graph, list[NodeProto]()
        safe = {n.output[0] for n in graph.node if n.op_type in ("DequantizeLinear", "Sqrt")}

        def emit(op: str, *inputs: str) -> str:
            nodes.append(helper.make_node(op, inputs, [name := self._name(inputs[0])], name))
            return name

        for node in graph.node:
            d = node.input[-1] if node.op_type in ("Div", "Reciprocal") else ""
            kind = self._types[d].elem_type if d in self._types and d not in safe else 0
            is_several = math.prod(self._shapes.get(d, [])) > 1
            is_float = kind in (TensorProto.FLOAT, TensorProto.FLOAT16)
            if not (is_several and is_float and self._is_on_device(node)):
                nodes.append(node)
                continue
            dtype = helper.tensor_dtype_to_np_dtype(kind)
            # The largest half may stand for any larger divisor, so its quotient is left at 0.
            numbers, size = (_LARGEST_DIVISOR, LARGEST_HALF, 0.25, 1), emit("Abs", d)
            most, clipped, less, same = (self._constant(graph, d, n, dtype) for n in numbers)
            is_large = emit("And", emit("Greater", size, most), emit("Less", size, clipped))
            scale = emit("Where", is_large, less, same)
            y, node.input[-1], node.output[0] = node.output[0], emit("Mul", d, scale), self._name(d)
            nodes += [node, helper.make_node("Mul", [node.output[0], scale], [y], self._name(y))]
        replace_nodes(graph, nodes)

    def _keep_signs(self, unsigned: Mapping[str, NodeProto]) -> None:
        """Quantise again the operands that must not lose their sign. Weights of 8 bits are safe."""
        graph, nodes = self._model.graph, list[NodeProto]()
        for node in graph.node:
            operands = node.input[:2] if node.op_type in _BETTER_SIGNED else [""]
            last = self._dequantizers.get(operands[-1])
            is_wide = last and TensorProto.INT16 in map(self._stored.get, last.input[::2])
            for index, x in enumerate(operands):
                if is_wide and (like := unsigned.get(x)):
                    form = [each for each in like.attribute if each.name != "output_dtype"]
                    for op in ("QuantizeLinear", "DequantizeLinear"):
                        inputs, y = [node.input[index], *like.input[1:]], self._name(x)
                        nodes.append(helper.make_node(op, inputs, [y], y, None, like.domain))
                        nodes[-1].attribute.extend(form)
                        node.input[index] = y
            nodes.append(node)
        replace_nodes(graph, nodes)

    def _is_on_device(self, node: NodeProto) -> bool:
        """An operand of unknown shape keeps a node on the CPU, though its result may have one."""
        return all(all(self._shapes.get(name, [0])) for name in node.input if name)

    def _is_plain_norm(self, node: NodeProto, shape: Sequence[int]) -> bool:
        """Whether it spans the last axis alone, with a vector for a scale and no statistics."""
        axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
        is_last = axis in (-1, len(shape) - 1)
        return is_last and len(self._shapes.get(node.input[1], [])) == 1 == len(node.output)

    def _repeat_operands(
        self, graph: GraphProto, nodes: list[NodeProto], node: NodeProto, widths: list[list[int]]
    ) -> None:
        """Repeat what is broadcast along a short axis, such as the positions of a few rows.

        Any axis counts, since onnxruntime moves transposes. A bias or the scale of a norm is safe,
        and must stay as it is to be fused.
        """
        y = self._shapes[node.output[0]]
        for index, x in enumerate(node.input[: 1 if node.op_type == "Expand" else None]):
            own = self._shapes.get(x, [0])
            is_bias = node.op_type in ("Add", "Sum") and math.prod(own) in own
            is_round = any(size > 4 and size % 4 == 0 for size in own)
            if is_round and all(own) and not is_bias and own not in widths:
                node.input[index] = self._after(graph, nodes, x, *_repeats(own, y))

    def _skip_lines(self, graph: GraphProto, nodes: list[NodeProto], conv: NodeProto) -> None:
        """Let a Slice take the vertical stride of a convolution with no window, in a low image."""
        form = {each.name: each.ints for each in conv.attribute}
        strides, x = form.get("strides", [1]), self._shapes.get(conv.input[0], [0] * 4)
        is_plain = not (self._restores(conv) or any(form.get("pads", ())))
        has_steps = any(not each.domain and each.version > 9 for each in self._model.opset_import)
        if is_plain and has_steps and strides[0] > 1 and 1 < x[2] < 8:
            step = Insert("Slice", [[0], [x[2]], [2], [strides[0]]])
            conv.input[0], strides[0] = self._after(graph, nodes, conv.input[0], step), 1

    def _restores(self, node: NodeProto) -> bool:
        if node.op_type == "Conv":
            return math.prod(self._shapes.get(node.input[1], [])[2:]) > 1
        return node.op_type in _RESTORING

    def _misreads_rearranged(self, node: NodeProto) -> bool:
        """onnxruntime fuses a ReduceMean into a norm. A product with one matrix is safe."""
        if node.op_type == "ReduceMean" or re.search("(Layer|Lp|RMS)Normalization", node.op_type):
            return True
        if not self._batch(node):
            return False
        a, b = (self._shapes[name][:-2] for name in node.input)
        return a != b and math.prod(b) > 1

    def _batch(self, node: NodeProto) -> list[int]:
        """The leading axes of a product of matrices. For any other node there are none."""
        if node.op_type == "Einsum" and (terms := einsum_terms(node)):
            a, b, y = (term[:-2] for term in terms)
            is_product = a == y and y.endswith(b)
        else:
            turned = any(each.i for each in node.attribute if each.name.startswith("transBatch"))
            is_product = node.op_type in ("MatMul", "FusedMatMul") and not turned
        if not is_product or not all(name in self._shapes for name in node.input):
            return []
        batches = [self._shapes[name][:-2] for name in node.input]
        return [*np.broadcast_shapes(*batches)] if all(map(all, batches)) else []


def _slides_plainly(pool: NodeProto) -> bool:
    """Whether a window that is not 3 by 3 moves in steps of 1, with no gaps and no border."""
    form = {each.name: [*each.ints] for each in pool.attribute}
    has_border = any(form.get("pads", ())) or any(b"SAME" in each.s for each in pool.attribute)
    is_dense = {*form.get("strides", ()), *form.get("dilations", ())} <= {1}
    return is_dense and not has_border and form["kernel_shape"] != [3, 3]


def _repeats(own: Sequence[int], y: Sequence[int]) -> Iterator[Insert]:
    """The steps that spread the shape `own` over the short axes of `y`. All NPUs have Concat."""
    full = [1] * (len(y) - len(own)) + [*own]
    axes = [axis for axis, size in enumerate(y) if full[axis] == 1 < size < 8]
    if axes and len(own) < len(y):
        yield Insert("Reshape", [full])
    for axis in axes:
        yield Insert("Concat", copies=y[axis], axis=axis)
