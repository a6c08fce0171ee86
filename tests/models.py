"""Small models in ONNX text, and the comparison with plain onnxruntime."""

import numpy as np
import onnx
import onnxruntime as ort

CPU = ["CPUExecutionProvider"]


def model(text, opset=17, **weights):
    """A serialised model. A weight is an array, or a shape to fill with random floats."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>'
    proto, rng = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.normal(0, 0.5, value).astype(np.float32) if isinstance(value, tuple) else value
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return proto.SerializeToString()


def plain(source):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1
    return ort.InferenceSession(source, options, CPU)


def assert_same(results, expected, tolerance=1e-4):
    assert len(results) == len(expected)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind == "f":
            np.testing.assert_allclose(result, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(result, wanted)


def check(session, oracle, feeds, tolerance=1e-4):
    results = session.run(None, feeds)
    assert_same(results, oracle.run(None, feeds), tolerance)
    return results


def floats(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(1, 1, shape).astype(np.float32)


def tokens(batch, length, vocabulary=100):
    ids = np.random.default_rng([batch, length]).integers(1, vocabulary, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def bert_tokens(batch, length):
    feeds = tokens(batch, length, vocabulary=20_000)
    return feeds | {"token_type_ids": np.zeros((batch, length), np.int64)}


def encoder(positions=512):
    """One attention layer with a position table, a weak mask and masked mean pooling."""
    return model(
        """
        encoder (int64[batch_size, sequence_length] input_ids,
                 int64[batch_size, sequence_length] attention_mask)
            => (float[batch_size, sequence_length, 8] hidden, float[batch_size, 8] embedding)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2},
         float unit = {1}, float weak = {-10000}, float tiny = {1e-9}>
        {
            words = Gather(table, input_ids)
            length = Shape<start = 1>(input_ids)
            places = Slice(positions, zero, length)
            x = Add(words, places)
            keys = Transpose<perm = [0, 2, 1]>(x)
            scores = MatMul(x, keys)
            weight = Cast<to = 1>(attention_mask)
            hide = Sub(unit, weight)
            bias = Mul(hide, weak)
            row = Unsqueeze(bias, one)
            masked = Add(scores, row)
            [attention] probabilities = Softmax(masked)
            hidden = MatMul(probabilities, x)
            column = Unsqueeze(weight, two)
            kept = Mul(hidden, column)
            total = ReduceSum<keepdims = 0>(kept, one)
            count = ReduceSum<keepdims = 0>(column, one)
            divisor = Max(count, tiny)
            embedding = Div(total, divisor)
        }
        """,
        table=(100, 8),
        positions=(positions, 8),
    )


def centring():
    """Each row less its mean: wrong under zero padding, and independent along the batch."""
    return model(
        """
        centring (float[batch, seq] x) => (float[batch, seq] y, float[batch, 1] mean) {
            [average] mean = ReduceMean<axes = [1]>(x)
            y = Sub(x, mean)
        }
        """
    )


def shares():
    """A softmax of each row, which no tiles can serve. It is independent along the batch."""
    return model("shares (float[batch, seq] x) => (float[batch, seq] y) { y = Softmax(x) }")


def decoder():
    """Two attention layers with a cache. The mask's declared length is false, as in old exports."""
    layers = "".join(
        f"""
        new{n} = MatMul(x{n}, w{n})
        present{n} = Concat<axis = 1>(past{n}, new{n})
        keys{n} = Transpose<perm = [0, 2, 1]>(present{n})
        scores{n} = MatMul(x{n}, keys{n})
        masked{n} = Add(scores{n}, bias)
        weights{n} = Softmax(masked{n})
        x{n + 1} = MatMul(weights{n}, present{n})
        """
        for n in range(2)
    )
    return model(
        """
        decoder (int64[batch, seq] input_ids, int64[batch, "past + 1"] attention_mask,
                 float[batch, past, 8] past0, float[batch, past, 8] past1)
            => (float[batch, seq, 100] logits, float[batch, total, 8] present0,
                float[batch, total, 8] present1)
        <int64 none = {0}, int64 step = {1}, int64[1] one = {1}, float open = {0},
         float shut = {-3e38}>
        {
            cached = Shape(past0)
            before = Gather(cached, step)
            given = Shape(input_ids)
            length = Gather(given, step)
            after = Add(before, length)
            places = Range(before, after, step)
            every = Range(none, after, step)
            queries = Unsqueeze(places, one)
            causal = LessOrEqual(every, queries)
            flags = Cast<to = 9>(attention_mask)
            row = Unsqueeze(flags, one)
            visible = And(causal, row)
            bias = Where(visible, open, shut)
            words = Gather(table, input_ids)
            offsets = Gather(positions, places)
            x0 = Add(words, offsets)
        """
        + layers
        + "logits = MatMul(x2, head) }",
        table=(100, 8),
        positions=(64, 8),
        head=(8, 100),
        w0=(8, 8),
        w1=(8, 8),
    )


def detector():
    """A convolutional backbone that ends in NonMaxSuppression."""
    return model(
        """
        detector (float[1, 3, height, width] image) => (float[found, 4] picked)
        <int64[3] rows = {1, 5, -1}, int64[2] parts = {4, 1}, int64[1] most = {5},
         float[1] overlap = {0.5}, float[1] sure = {0.3}, int64 last = {2}, int64[1] zero = {0}>
        {
            a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(image, w1, b1)
            b = Relu(a)
            c = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(b, w2)
            d = Reshape(c, rows)
            corners, logits = Split<axis = 1>(d, parts)
            boxes = Transpose<perm = [0, 2, 1]>(corners)
            scores = Softsign(logits)
            [nms] kept = NonMaxSuppression(boxes, scores, most, overlap, sure)
            which = Gather<axis = 1>(kept, last)
            flat = Squeeze(boxes, zero)
            picked = Gather(flat, which)
        }
        """,
        w1=(4, 3, 3, 3),
        b1=(4,),
        w2=(5, 4, 3, 3),
    )
