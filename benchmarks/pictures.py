"""Pictures of many times their bucket's area, in tiles that share their statistics.

An upscaler with squeeze-and-excite and a latent decoder with group norm, both with random weights,
run beside a dynamic session. Each peak of memory is that of a process of its own. Linux only.
"""

import argparse
import resource
import statistics
import time

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper
from tables import print_table
from tiles import in_new_process

import dynshape


class Network:
    """Writes a model of one picture, `x`, node by node."""

    def __init__(self, channels):
        self.channels, self.nodes, self.weights = channels, [], []
        self.rng = np.random.default_rng(0)

    def add(self, op, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.stored(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"t{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def stored(self, array):
        self.weights.append(numpy_helper.from_array(array, f"w{len(self.weights)}"))
        return self.weights[-1].name

    def random(self, *shape, scale=1.0):
        return self.rng.normal(0, scale, shape).astype(np.float32)

    def conv(self, x, inputs, outputs, size=3):
        kernel = self.random(outputs, inputs, size, size, scale=(inputs * size**2) ** -0.5)
        return self.add("Conv", x, kernel, self.random(outputs, scale=0.1), pads=[size // 2] * 4)

    def model(self):
        shape = [1, self.channels, "height", "width"]
        x = helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)
        y = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "picture", [x], [y], self.weights)
        opsets = [helper.make_opsetid("", 17)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def upscaler(width=64, blocks=3):
    """Residual blocks with channel attention, as in RCAN and Real-CUGAN."""
    net = Network(3)
    x = net.conv("x", 3, width)
    for _ in range(blocks):
        inner = net.conv(net.add("Relu", net.conv(x, width, width)), width, width)
        squeezed = net.conv(net.add("GlobalAveragePool", inner), width, width // 8, 1)
        gate = net.add("Sigmoid", net.conv(net.add("Relu", squeezed), width // 8, width, 1))
        x = net.add("Add", x, net.add("Mul", inner, gate))
    net.add("DepthToSpace", net.conv(x, width, 12), blocksize=2, mode="CRD")
    return net


def decoder(width=128, groups=32):
    """Residual blocks with group norm, as PyTorch exports those of a diffusion model's decoder."""
    net = Network(4)

    def activated(x):
        grouped = net.add("Reshape", x, np.array([0, groups, -1]))
        ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
        normed = net.add("InstanceNormalization", grouped, ones, zeros, epsilon=1e-6)
        normed = net.add("Reshape", normed, net.add("Shape", x))
        scaled = net.add("Mul", normed, 1 + net.random(width, 1, 1, scale=0.1))
        shifted = net.add("Add", scaled, net.random(width, 1, 1, scale=0.1))
        return net.add("Mul", shifted, net.add("Sigmoid", shifted))

    def block(x):
        inner = net.conv(activated(x), width, width)
        return net.add("Add", x, net.conv(activated(inner), width, width))

    x = block(net.conv("x", 4, width))
    x = net.add("Resize", x, "", np.array([1, 1, 2, 2], np.float32), mode="nearest")
    net.conv(activated(block(net.conv(x, width, width))), width, 3)
    return net


MODELS = {"upscaler": (upscaler, 128), "decoder": (decoder, 64)}  # Each with its bucket.


def opened(name, bucket, threads, tiled):
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    source = MODELS[name][0]().model()
    if tiled:
        return dynshape.InferenceSession(source, options, dims={"height": bucket, "width": bucket})
    return ort.InferenceSession(source, options)


def timed(session, side, clock):
    shape = (1, session.get_inputs()[0].shape[1], side, side)
    x = np.random.default_rng(0).normal(0, 1, shape).astype(np.float32)
    start = clock()
    (y,) = session.run(None, {"x": x})
    return clock() - start, y


def side_by_side(name, bucket, threads, side, rounds):
    """The two sessions take turns, so that a change in the machine's load reaches both."""
    clock = time.process_time if threads == 1 else time.perf_counter
    sessions = [opened(name, bucket, threads, tiled) for tiled in (False, True)]
    (_, expected), (_, got) = (timed(each, side, clock) for each in sessions)
    times = [[timed(each, side, clock)[0] for each in sessions] for _ in range(rounds)]
    stats = sessions[1].stats()
    return {
        "model": name,
        "bucket": bucket,
        "side": side,
        "dynamic, s": round(statistics.median(each for each, _ in times), 2),
        "tiled, s": round(statistics.median(each for _, each in times), 2),
        "ratio": round(statistics.median(ours / theirs for theirs, ours in times), 2),
        "graphs": stats.compiles,
        "runs": sum(each.runs for each in stats.buckets) // (rounds + 1),
        "error": f"{np.abs(got - expected).max():.0e}",
    }


def peak_megabytes(name, bucket, threads, side, tiled):
    timed(opened(name, bucket, threads, tiled), side, time.perf_counter)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--bucket", type=int, help="the side of a tile; each model has a default")
    parser.add_argument("--times", type=float, default=16, help="the area, in buckets")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    rows = []
    for name in args.models:
        bucket = args.bucket or MODELS[name][1]
        setup = name, bucket, args.threads, round(bucket * args.times**0.5)
        row = in_new_process(side_by_side, *setup, args.rounds)
        for label, tiled in (("dynamic, MB", False), ("tiled, MB", True)):
            row[label] = in_new_process(peak_megabytes, *setup, tiled)
        rows.append(row)
    print_table("Tiles that share their statistics", rows)


if __name__ == "__main__":
    main()
