import numpy as np
import pytest

import dynshape
from tests.libraries.conftest import library

optimum = library("optimum.onnxruntime")
transformers = library("transformers")

pytestmark = [pytest.mark.download, pytest.mark.filterwarnings("error::dynshape.DynshapeWarning")]


def test_feature_extraction():
    name = "Xenova/all-MiniLM-L6-v2"
    place = {"subfolder": "onnx", "file_name": "model.onnx"}
    texts = ["Padding is harder than it looks.", "Short."]
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        texts, padding=True, return_tensors="np"
    )
    model = optimum.ORTModelForFeatureExtraction.from_pretrained(name, **place)
    expected = model(**inputs).last_hidden_state
    model.session = dynshape.wrap(model.session, dims={"sequence_length": 32})
    with dynshape.patch(dims={"sequence_length": 32}):
        patched = optimum.ORTModelForFeatureExtraction.from_pretrained(name, **place)
    for each in (model, patched):
        np.testing.assert_allclose(each(**inputs).last_hidden_state, expected, atol=1e-4)
        assert each.session.stats().buckets[0].sizes["sequence_length"] == 32


def test_greedy_generation_gives_the_same_tokens(tmp_path):
    name = "distilbert/distilgpt2"
    original = optimum.ORTModelForCausalLM.from_pretrained(name, export=True)
    original.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = tokenizer(["The sea was calm, and", "Once"], padding=True, return_tensors="pt")
    with dynshape.patch(dims={"sequence_length": [1, 8], "past_sequence_length": [16, 64]}):
        padded = optimum.ORTModelForCausalLM.from_pretrained(tmp_path)
    settings = {"max_new_tokens": 24, "min_new_tokens": 24, "do_sample": False}
    expected = original.generate(**prompts, **settings)
    assert padded.generate(**prompts, **settings).tolist() == expected.tolist()
    assert (padded.session.stats().runs, padded.session.stats().compiles) == (24, 3)


def test_io_binding():
    name = "Xenova/all-MiniLM-L6-v2"
    place = {"subfolder": "onnx", "file_name": "model.onnx"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    plain = optimum.ORTModelForFeatureExtraction.from_pretrained(name, **place)
    with dynshape.patch(dims={"batch_size": 2, "sequence_length": 32}):
        bound = optimum.ORTModelForFeatureExtraction.from_pretrained(
            name, use_io_binding=True, **place
        )
    for texts in (["Padding is harder than it looks.", "Short."], ["One."]):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        got, expected = (each(**inputs).last_hidden_state for each in (bound, plain))
        np.testing.assert_allclose(got, expected, atol=1e-4)
    assert bound.use_io_binding and bound.session.stats().runs == 2
