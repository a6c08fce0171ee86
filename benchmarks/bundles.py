"""Time from a new process to MiniLM's first answer: from a bundle, and with onnxruntime alone.

onnxruntime alone loads one bucket's graph from the same bundle, and is handed a padded request.
Where QNN is emulated its run takes seconds, which would hide the rest, so the time until the graph
is loaded is given too.
"""

import argparse
import compileall
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
from huggingface_hub import hf_hub_download

import dynshape

# Each program prints the time at which its graph was loaded, and that of its answer.
WITH_DYNSHAPE = """
import sys, time, numpy as np, dynshape
session = dynshape.InferenceSession(sys.argv[1])
feeds, began = dict(np.load(sys.argv[2])), time.time()
session.run(None, feeds)
answered, stats = time.time(), session.stats()
assert stats.compiles == 0
print(began + stats.wait_seconds, answered)
"""
ALONE = """
import importlib, json, sys, time, numpy as np, onnxruntime as ort
options, (name, settings, plugin) = ort.SessionOptions(), json.loads(sys.argv[3])
if plugin:
    library = importlib.import_module(plugin).get_library_path()
    ort.register_execution_provider_library(name, library)
    devices = [each for each in ort.get_ep_devices() if each.ep_name == name]
    options.add_provider_for_devices(devices[:1], settings)
session = ort.InferenceSession(sys.argv[1], options, None if plugin else [(name, settings)])
feeds, loaded = dict(np.load(sys.argv[2])), time.time()
session.run(None, feeds)
print(loaded, time.time())
"""


def timed(program, *arguments):
    began = time.time()
    printed = subprocess.check_output([sys.executable, "-c", program, *arguments], text=True)
    return [float(moment) - began for moment in printed.split()[-2:]]


def plain_arguments(bundle, provider):
    settings, plugin = bundle.providers[provider], None
    if provider == "QNNExecutionProvider":
        import onnxruntime_qnn

        settings = settings | {"backend_path": onnxruntime_qnn.get_qnn_htp_path()}
        plugin = "onnxruntime_qnn"
    elif any(
        "library_path" in x.ep_metadata for x in ort.get_ep_devices() if x.ep_name == provider
    ):
        plugin = "onnxruntime_ep_openvino"
    return json.dumps([provider, settings, plugin])


def measure(model, provider, sizes, rounds, folder):
    """The bundle's size over the model's, and the median seconds of dynshape and of onnxruntime."""
    dims = {"batch_size": 1, "sequence_length": sizes}
    bundle = dynshape.build(model, folder / "bundle", None, [provider], dims=dims, check=False)
    bucket = json.loads((folder / "bundle/bundle.json").read_text())["buckets"][0]
    ids = np.arange(1000, 1011)[None]
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    pad = ort.InferenceSession(
        folder / "bundle" / bucket["pad"], providers=["CPUExecutionProvider"]
    )
    names = [each.name for each in pad.get_outputs() if each.name != "padded/dynshape/sizes"]
    padded = zip(names, pad.run(names, feeds), strict=True)
    np.savez(folder / "real.npz", **feeds)
    np.savez(folder / "padded.npz", **{name.removeprefix("padded/"): x for name, x in padded})
    ours = WITH_DYNSHAPE, folder / "bundle", folder / "real.npz"
    theirs = ALONE, folder / "bundle" / bucket["graph"], folder / "padded.npz"
    times = [
        (*timed(*ours), *timed(*theirs, plain_arguments(bundle, provider))) for _ in range(rounds)
    ]
    return bundle.bytes / Path(model).stat().st_size, *map(
        statistics.median, zip(*times, strict=True)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("providers", nargs="*", default=["CPU", "QNN"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--buckets", type=int, default=8)
    parser.add_argument("--model", help="a copy of MiniLM (default: download it)")
    args = parser.parse_args()
    compileall.compile_dir(Path(dynshape.__file__).parent, quiet=1)  # As pip does on installing.
    model = args.model or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sizes = [16 * number for number in range(1, args.buckets + 1)]

    print("| Provider | Bundle / model | Loaded | Alone | Ratio | First answer | Alone | Ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.providers:
        provider = name.removesuffix("ExecutionProvider") + "ExecutionProvider"
        try:
            with tempfile.TemporaryDirectory() as folder:
                size, *times = measure(model, provider, sizes, args.rounds, Path(folder))
        except dynshape.ProviderError as error:
            print(f"| {name} | skipped: {error} |")
            continue
        pairs = zip(times[:2], times[2:], strict=True)
        cells = (f"{ours:.2f} s | {alone:.2f} s | {ours / alone:.2f}" for ours, alone in pairs)
        print(f"| {name} | {size:.2f} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
