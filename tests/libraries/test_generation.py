"""Optimum's `generate` with no settings, with the two variables, and on prompts in pieces."""

import pytest

import dynshape
from tests.libraries.conftest import library
from tests.libraries.test_merged_decoders import t5

optimum = library("optimum.onnxruntime")
torch, transformers = library("torch"), library("transformers")

pytestmark = pytest.mark.filterwarnings("ignore", "error::dynshape.DynshapeWarning")

SIZES = {"vocab_size": 200, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODERS = {
    "gpt2": {"initializer_range": 0.3, "bos_token_id": 0, "eos_token_id": 1},
    "mistral": {"num_key_value_heads": 2, "intermediate_size": 48, "sliding_window": 12},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.3},
}


def exported(network, task, folder):
    export = library("optimum.exporters.onnx").onnx_export_from_model
    export(network.eval(), folder, task=f"{task}-with-past", do_validation=False)
    return folder


@pytest.fixture(scope="module", params=DECODERS)
def decoder(request, tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(request.param, **SIZES, **DECODERS[request.param])
    network = transformers.AutoModelForCausalLM.from_config(config)
    return exported(network, "text-generation", tmp_path_factory.mktemp(request.param))


def set_variables(monkeypatch):
    monkeypatch.setenv("ORT_MIGRAPHX_DYNAMIC_DIMENSIONS_INDEX", "1")
    monkeypatch.setenv("ORT_MIGRAPHX_MAX_DYNAMIC_DIM_SIZE", "512")


def generated(kind, folder, inputs, count, **keywords):
    """The model, once it has given the tokens that it does without dynshape."""
    settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    expected = kind.from_pretrained(folder).generate(**inputs, **settings).tolist()
    with dynshape.patch(**keywords):
        model = kind.from_pretrained(folder)
    assert model.generate(**inputs, **settings).tolist() == expected
    return model


@pytest.mark.parametrize("settings", ["none", "the two variables", "pieces"])
def test_a_decoder_takes_two_graphs(decoder, settings, monkeypatch):
    if settings == "the two variables":
        set_variables(monkeypatch)
    dims = {"sequence_length": [1, 8], "attention_mask:1": 256} if settings == "pieces" else None
    ids = torch.arange(10, 31)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    stats = generated(optimum.ORTModelForCausalLM, decoder, inputs, 30, dims=dims).session.stats()
    assert (stats.compiles, stats.cpu_runs) == (2, 0)
    assert [x.runs for x in stats.buckets if x.sizes["sequence_length"] == 1] == [29]


@pytest.mark.parametrize("has_variables", [False, True])
def test_a_merged_decoder_takes_two_graphs(has_variables, tmp_path, monkeypatch):
    torch.manual_seed(0)
    network, kind, inputs = t5()
    if has_variables:
        set_variables(monkeypatch)
    folder = exported(network, "text2text-generation", tmp_path)
    stats = generated(kind, folder, inputs, 30).decoder.session.stats()
    assert (stats.compiles, stats.cpu_runs) == (2, 0)
