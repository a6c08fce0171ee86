"""Optimum's `generate` on merged decoders, which it picks by default. The weights are random."""

import pytest

import dynshape
from tests.libraries.conftest import library

optimum = library("optimum.onnxruntime")
torch, transformers = library("torch"), library("transformers")

TOKENS = 12
SPECIAL = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 0}


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = transformers.T5Config(vocab_size=200, initializer_factor=4.0, **sizes, **SPECIAL)
    ids = torch.randint(2, 200, (2, 9))
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    network = transformers.T5ForConditionalGeneration(config)
    return network, optimum.ORTModelForSeq2SeqLM, {"input_ids": ids, "attention_mask": mask}


def whisper():
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    sizes = {f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in sizes.items()}
    config = transformers.WhisperConfig(
        vocab_size=200,
        d_model=32,
        init_std=0.3,
        bos_token_id=0,
        begin_suppress_tokens=None,
        **sizes,
        **SPECIAL,
    )
    network = transformers.WhisperForConditionalGeneration(config)
    return network, optimum.ORTModelForSpeechSeq2Seq, {"input_features": torch.randn(2, 80, 3000)}


@pytest.mark.filterwarnings("ignore", "error::dynshape.DynshapeWarning")
@pytest.mark.parametrize(
    ("make", "task", "context"),
    [(t5, "text2text-generation", 16), (whisper, "automatic-speech-recognition", 1500)],
)
def test_two_warmed_graphs_generate_the_same_tokens(make, task, context, tmp_path):
    torch.manual_seed(0)
    network, kind, inputs = make()
    export = library("optimum.exporters.onnx").onnx_export_from_model
    export(network.eval(), tmp_path, task=f"{task}-with-past", do_validation=False)
    settings = {"max_new_tokens": TOKENS, "min_new_tokens": TOKENS, "do_sample": False}
    expected = kind.from_pretrained(tmp_path).generate(**inputs, **settings).tolist()
    assert len({*expected[0], *expected[1]}) > 4

    dims = {"batch_size": 2, "encoder_sequence_length": context}
    dims |= {"decoder_sequence_length": 1, "past_decoder_sequence_length": 16}
    with dynshape.patch(dims=dims):
        model = kind.from_pretrained(tmp_path)
    decoder = model.decoder.session
    assert decoder._model_path.endswith("merged.onnx")
    decoder.warmup()
    assert decoder.stats().compiles == 2
    assert model.generate(**inputs, **settings).tolist() == expected
    stats = decoder.stats()
    assert (stats.runs, stats.compiles, stats.cpu_runs) == (TOKENS, 2, 0)
    assert model.encoder.session.stats().cpu_runs == 0
