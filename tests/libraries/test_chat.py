"""SmolLM2, as Optimum exports it, holds a chat in two graphs."""

import asyncio
import subprocess
import sys

import numpy as np
import pytest

import dynshape
from tests.docs import code_blocks
from tests.libraries.conftest import library
from tests.models import plain
from tests.state.decoders import empty_cache, one_thread, session_for

exporters = library("optimum.exporters.onnx")
optimum = library("optimum.onnxruntime")
torch = library("torch")

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")]

DIMS = {"batch_size": 1, "sequence_length": [1, 64], "attention_mask:1": 512}
EXAMPLES = [block for block in code_blocks("docs/chat.md") if block.language == "python"]


@pytest.fixture(scope="module")
def smollm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat") / "smollm2"
    name, task = "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"
    exporters.main_export(name, folder, task=task, do_validation=False, no_post_process=True)
    return folder


def test_the_example_in_the_docs_answers_both_questions(smollm2):
    (example,) = [block.code for block in EXAMPLES if not block.file]
    command = [sys.executable, "-c", example]
    said = subprocess.run(command, cwd=smollm2.parent, check=True, capture_output=True, text=True)
    assert said.stdout.index("Paris") < said.stdout.index("Rome")


def test_the_server_in_the_docs_answers_two_chats_in_shared_runs(smollm2, monkeypatch):
    library("fastapi")
    monkeypatch.chdir(smollm2.parent)
    (server,) = [block.code for block in EXAMPLES if block.file]
    exec(server, program := {})

    async def both():
        questions = [f"What is the capital of {country}?" for country in ("France", "Italy")]
        return await asyncio.gather(*map(program["ask"], questions))

    france, italy = asyncio.run(both())
    assert ("Paris" in france, "Rome" in italy) == (True, True)
    stats = program["session"].stats()
    assert (stats.compiles, stats.cpu_runs) == (3, 0)
    assert sum(bucket.runs for bucket in stats.buckets) < stats.runs


def test_three_turns_give_onnxruntimes_tokens(smollm2):
    oracle = plain(smollm2 / "model.onnx")
    session = session_for(smollm2 / "model.onnx", DIMS)
    session.warmup()
    stream, cache, seen = session.stream(), empty_cache(oracle), 0
    for length in (5, 300, 70):
        ids = np.random.default_rng(length).integers(1000, 2000, (1, length))
        for _ in range(4):
            positions = np.arange(seen, seen := seen + ids.shape[1])[None]
            mask = np.ones((1, seen), np.int64)
            feeds = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            logits, *presents = oracle.run(None, feeds | cache)
            cache, ids = dict(zip(cache, presents, strict=True)), logits[:, -1:].argmax(-1)
            np.testing.assert_allclose(stream.run(None, feeds)[0], logits, atol=2e-3)
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)


@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_the_same_tokens(smollm2, beams):
    dims = DIMS | {"batch_size": beams, "sequence_length": [1, 16]}
    with dynshape.patch(dims=dims, state="auto", sess_options=one_thread()) as sessions:
        padded = optimum.ORTModelForCausalLM.from_pretrained(smollm2)
    (session,) = sessions
    session.warmup()
    ids = torch.arange(1000, 1037)[None]
    settings = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False, "num_beams": beams}
    settings["attention_mask"] = torch.ones_like(ids)
    original = optimum.ORTModelForCausalLM.from_pretrained(smollm2, session_options=one_thread())
    expected = original.generate(ids, **settings)
    assert padded.generate(ids, **settings).tolist() == expected.tolist()
    assert (session.stats().compiles, session.stats().cpu_runs) == (2, 0)
