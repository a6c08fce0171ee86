"""MiniLM and ResNet-50, quantised for QNN and run in its emulator: frozen, and padded by dynshape.

Errors are against the quantised model on the CPU, as a share of the root mean square of its result.
Float nodes are those of QNN's own dump that read a float and make one. Nothing is timed.
"""

import argparse
import json
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import onnxruntime_qnn as qnn
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quantize
from onnxruntime.quantization.execution_providers.qnn import (
    get_qnn_qdq_config,
    qnn_preprocess_model,
)
from tables import print_table
from workloads import MINILM, text_feeds

import dynshape

FLOAT_TYPES = (0x0216, 0x0232)  # QNN's codes for half and single precision.


def sentence(rng, batch_size, sequence_length):
    ids = rng.integers(1000, 20_000, (batch_size, sequence_length))
    ids[:, 0], ids[:, -1] = 101, 102
    return text_feeds(ids[0])


def image(rng, batch, height, width):
    coarse = rng.standard_normal((batch, 3, height // 8, width // 8), np.float32)
    return {"pixel_values": coarse.repeat(8, 2).repeat(8, 3)}


def quantised(source, path, bits, requests):
    if not path.exists():
        prepared = path.with_suffix(".float.onnx")
        source = prepared if qnn_preprocess_model(source, prepared, fuse_layernorm=True) else source
        reader = SimpleNamespace(get_next=lambda: next(requests, None))
        kind = QuantType.QUInt16 if bits == 16 else QuantType.QUInt8
        quantize(source, path, get_qnn_qdq_config(source, reader, activation_type=kind))
        prepared.unlink(missing_ok=True)
    return path


def options(frozen_at=()):
    made = ort.SessionOptions()
    made.intra_op_num_threads, made.log_severity_level = 1, 3
    made.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    for name, size in dict(frozen_at).items():
        made.add_free_dimension_override_by_name(name, size)
    return made


def settings(dump):
    emulator = {"backend_path": qnn.get_qnn_htp_path(), "htp_arch": "73", "soc_model": "60"}
    return emulator | {"dump_json_qnn_graph": "1", "json_qnn_graph_dir": dump}


def nodes_in(dump):
    documents = (json.loads(path.read_text()) for path in Path(dump).rglob("*.json"))
    (graph,) = (each["graph"] for each in documents if "nodes" in each.get("graph", ()))
    floats = {name for name, x in graph["tensors"].items() if x["data_type"] in FLOAT_TYPES}
    nodes = graph["nodes"].values()
    in_floats = [n for n in nodes if floats & {*n["input_names"]} and floats & {*n["output_names"]}]
    return {"nodes": len(nodes), "float nodes": len(in_floats)}


def compare(name, path, feeds, sizes, bucket):
    expected = ort.InferenceSession(path, providers=["CPUExecutionProvider"]).run(None, feeds)[0]
    for way in ("frozen", "dynshape"):
        with tempfile.TemporaryDirectory() as dump:
            if way == "frozen":
                devices = [d for d in ort.get_ep_devices() if d.ep_name == qnn.get_ep_name()]
                (made := options(sizes)).add_provider_for_devices(devices, settings(dump))
                session = ort.InferenceSession(path, made)
            else:
                providers = [(qnn.get_ep_name(), settings(dump))]
                session = dynshape.InferenceSession(path, options(), providers, dims=bucket)
            error = np.linalg.norm(session.run(None, feeds)[0] - expected)
            share = f"{error / np.linalg.norm(expected):.2%}"
            yield {"model": name, "way": way, "error": share, **nodes_in(dump)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the models that architectures.py exported")
    parser.add_argument("--bits", type=int, choices=[8, 16], default=16)
    args, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    logging.disable(logging.WARNING)  # The quantiser's advice.
    ort.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    text = {"batch_size": 1, "sequence_length": 11}, {"batch_size": 1, "sequence_length": 16}
    square = {"batch": 1, "height": 40, "width": 56}, {"batch": 1, "height": 96, "width": 64}
    for name, source, draw, (sizes, bucket) in [
        ("MiniLM", hf_hub_download(MINILM, "onnx/model.onnx"), sentence, text),
        ("ResNet-50", args.folder / "resnet50_ts.onnx", image, square),
    ]:
        requests = iter([draw(rng, **sizes) for _ in range(8)])
        path = quantised(source, args.folder / f"{name}.{args.bits}.onnx", args.bits, requests)
        rows += compare(name, path, draw(rng, **sizes), sizes, bucket)
    print_table(f"On QNN in {args.bits} bits", rows)


if __name__ == "__main__":
    main()
