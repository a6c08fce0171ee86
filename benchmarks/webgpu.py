"""The hazard graphs on WebGPU: of those that it takes whole at a fixed shape, how many stay on it.

python -m benchmarks.webgpu [--capture] [FOLDER]
"""

import argparse
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx.parser
import onnxruntime as ort
import onnxruntime_ep_webgpu as plugin

import dynshape
from tests.rules.test_hazards import BUCKET, FOLDER, requests

NAME, CPU = plugin.get_ep_name(), "CPUExecutionProvider"
SETTINGS = {"enableInt64": "1"}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=FOLDER)
    parser.add_argument("--capture", action="store_true", help="turn on graph capture")
    args = parser.parse_args()
    ort.set_default_logger_severity(4)
    ort.register_execution_provider_library(NAME, plugin.get_library_path())
    grades = defaultdict(list)
    for path in sorted(args.folder.glob("*.onnxtxt")):
        grade = judge(onnx.parser.parse_model(path.read_text()), args.capture)
        grades[grade].append(path.stem)
        if grade not in ("whole", "not taken"):
            print(f"{grade}: {path.stem}", flush=True)
    print({grade: len(names) for grade, names in grades.items()})
    return int("WRONG" in grades)


def judge(model, capture):
    axes = (dim for value in model.graph.input for dim in value.type.tensor_type.shape.dim)
    dims = {dim.dim_param: BUCKET for dim in axes if dim.dim_param}
    source, (full, *others) = model.SerializeToString(), requests(model, dims)
    oracle = ort.InferenceSession(source, options(), [CPU])
    if not takes_whole(source, dims, full, oracle):
        return "not taken"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        providers = [(NAME, SETTINGS | {"enableGraphCapture": capture})]
        session = dynshape.InferenceSession(source, options(), providers, dims=dims)
        if not all(same(session.run(None, x), oracle.run(None, x)) for x in (full, *others[-5:])):
            return "WRONG"
    stats = session.stats()
    placed = {provider for bucket in stats.buckets for provider in bucket.placement}
    if placed - {NAME} or stats.compiles != 1 or stats.cpu_runs:
        return "partly on the CPU"
    return "not captured" if any("without capture" in str(w.message) for w in caught) else "whole"


def takes_whole(source, dims, feeds, oracle):
    frozen = options()
    frozen.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    frozen.add_provider_for_devices(
        [d for d in ort.get_ep_devices() if d.ep_name == NAME], SETTINGS
    )
    for name, size in dims.items():
        frozen.add_free_dimension_override_by_name(name, size)
    try:
        got = ort.InferenceSession(source, frozen, enable_fallback=0).run(None, feeds)
    except Exception:  # onnxruntime's errors share no other base.
        return False
    return same(got, oracle.run(None, feeds))


def options():
    result = ort.SessionOptions()
    result.intra_op_num_threads, result.log_severity_level = 1, 4
    return result


def same(got, expected):
    return all(
        np.allclose(a, b, 1e-2 if b.itemsize == 2 else 2e-3, 2e-3, equal_nan=True)
        if a.shape == b.shape and b.dtype.kind == "f"
        else np.array_equal(a, b)
        for a, b in zip(got, expected, strict=True)
    )


if __name__ == "__main__":
    raise SystemExit(main())
