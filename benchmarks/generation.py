"""What Optimum's `generate` costs with only the two ORT_MIGRAPHX_ variables, and with no settings.

Each folder is an Optimum export with a cache, of a decoder or an encoder-decoder. A token's
time is that of `run` on the decoder's session, which is handed the whole cache at each step.
"""

import argparse
import json
import os
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import onnxruntime
import torch
from optimum.onnxruntime import ORTModelForCausalLM, ORTModelForSeq2SeqLM
from tables import print_table

import dynshape
from dynshape._runtime.compiling import Backend

VARIABLES = {
    "ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX": "1",
    "ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE": "512",
}


def slow_compiles(delay):
    compile_ = Backend.compile

    def slowly(self, job):
        time.sleep(delay)
        compiled = compile_(self, job)
        return replace(compiled, seconds=compiled.seconds + delay)

    return mock.patch.object(Backend, "compile", slowly)


def generate(folder, padded, args):
    """The tokens, the median seconds of one, and the decoder's session."""
    has_encoder = json.loads((folder / "config.json").read_text()).get("is_encoder_decoder")
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, args.threads
    with dynshape.patch() if padded else nullcontext():
        kind = ORTModelForSeq2SeqLM if has_encoder else ORTModelForCausalLM
        model = kind.from_pretrained(folder, session_options=options, use_io_binding=False)
    session, seconds = (model.decoder if has_encoder else model).session, []
    run = session.run

    def timed(*arguments):
        began, results = time.perf_counter(), run(*arguments)
        seconds.append(time.perf_counter() - began)
        return results

    ids = torch.arange(100, 100 + args.prompt)[None]
    counts = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
    with mock.patch.object(session, "run", timed):
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)
    return tokens.tolist(), np.median(seconds[1:]), session


def measure(folder, args):
    sides = {
        "the two variables, at 512": mock.patch.dict(os.environ, VARIABLES),
        f"no settings, compiles of {args.delay:g} s": slow_compiles(args.delay),
    }
    for name, conditions in sides.items():
        expected, dynamic, _ = generate(folder, False, args)
        with conditions:
            tokens, seconds, session = generate(folder, True, args)
        stats = session.stats()
        yield {
            "settings": name,
            "decoder's compiles": stats.compiles,
            "runs on the CPU": stats.cpu_runs,
            "ms a token": f"{seconds * 1e3:.1f}",
            "over a dynamic session": f"{seconds / dynamic:.2f}",
            "same tokens": "yes" if tokens == expected else "no",
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--prompt", type=int, default=20)
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--delay", type=float, default=2, help="seconds added to each compile")
    parser.add_argument("--threads", type=int, default=0)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for folder in args.folders:
        print_table(folder.name, list(measure(folder, args)))


if __name__ == "__main__":
    main()
