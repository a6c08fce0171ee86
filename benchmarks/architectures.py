"""Export real architectures to ONNX with both of PyTorch's exporters.

    python benchmarks/architectures.py FOLDER [NAME ...]

A NAME such as gpt2_kv_ts or gpt2_kv_dy picks the TorchScript or the dynamo exporter. With no names,
it exports the pretrained models that the other benchmarks use. Needs torch, transformers 5 and
onnxscript. The tests export the same architectures tiny, with random weights.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
import transformers as hf

TOKENS = {0: "batch", 1: "seq"}
IMAGE = {0: "batch", 2: "height", 3: "width"}
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 32}
ENCODER = LAYERS | {"intermediate_size": 48, "vocab_size": 100}


@dataclass
class Recipe:
    network: torch.nn.Module
    forward: Callable
    outputs: list[str]
    inputs: dict = field(default_factory=dict)  # For each name, an example and its dynamic axes.

    def tokens(self, *names, length=7, axes=TOKENS):
        for name in names:
            example = torch.randint(3, 90, (2, length))
            if "mask" in name:  # Some zeros, or tracing would drop the mask.
                example = (torch.arange(length) < torch.tensor([[length], [length - 2]])).long()
            self.inputs[name] = example, axes
        return self


class Traced(torch.nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.network, self.call = recipe.network, recipe.forward

    def forward(self, *inputs):
        return self.call(*inputs)


def load(kind, repository, tiny_config):
    if tiny_config is None:
        return kind.from_pretrained(repository)
    torch.manual_seed(0)
    return kind.from_config(tiny_config)


def minilm(tiny):
    config = hf.BertConfig(**ENCODER) if tiny else None
    return load(hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", config)


def pooled(network):
    def forward(ids, mask):
        states = network(input_ids=ids, attention_mask=mask)[0]
        total = torch.einsum("bth,bt->bh", states, mask.to(states.dtype))
        return states, torch.nn.functional.normalize(total / mask.sum(1, keepdim=True), dim=1)

    return Recipe(network, forward, ["states", "sentence"]).tokens("input_ids", "attention_mask")


def minilm_pool(tiny):
    return pooled(minilm(tiny))


def minilm_nomask(tiny):
    network = minilm(tiny)

    def forward(ids):
        states = network(input_ids=ids)[0]
        return states, states.mean(dim=1)

    return Recipe(network, forward, ["states", "sentence"]).tokens("input_ids")


def decoder(network, positions):
    config, past, new = network.config, 5, 3
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    slots = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]

    def forward(ids, mask, *rest):
        cache, stored = hf.DynamicCache(), rest[-len(slots) :]
        for layer, pair in enumerate(zip(stored[::2], stored[1::2], strict=True)):
            cache.update(*pair, layer)
        places = rest[0] if positions else None
        logits = network(
            ids, attention_mask=mask, position_ids=places, past_key_values=cache
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    recipe = Recipe(network, forward, ["logits", *(f"present.{slot}" for slot in slots)])
    recipe.tokens("input_ids", length=new)
    recipe.tokens("attention_mask", length=past + new, axes={0: "batch", 1: "total"})
    if positions:
        recipe.inputs["position_ids"] = (past + torch.arange(new)).expand(2, -1).clone(), TOKENS
    for slot in slots:
        example = torch.randn(2, heads, past, width)
        recipe.inputs[f"past_key_values.{slot}"] = example, {0: "batch", 2: "past"}
    return recipe


def gpt2_kv(tiny, positions=True):
    config = hf.GPT2Config(n_layer=2, n_head=4, n_embd=32, vocab_size=100) if tiny else None
    return decoder(load(hf.AutoModelForCausalLM, "distilbert/distilgpt2", config), positions)


def gpt2_kv_nopos(tiny):
    return gpt2_kv(tiny, positions=False)


def wav2vec2(tiny):
    sizes = {
        "conv_dim": (8,) * 7,
        "num_conv_pos_embeddings": 16,
        "num_conv_pos_embedding_groups": 2,
    }
    config = hf.Wav2Vec2Config(**ENCODER, **sizes) if tiny else None
    network = load(hf.AutoModelForCTC, "facebook/wav2vec2-base-960h", config)
    inputs = {"input_values": (torch.randn(2, 6000), {0: "batch", 1: "samples"})}
    return Recipe(network, lambda audio: network(audio).logits, ["logits"], inputs)


def on_images(network, **arguments):
    inputs = {"pixel_values": (torch.randn(2, 3, 96, 128), IMAGE)}
    return Recipe(network, lambda image: network(image, **arguments)[0], ["result"], inputs)


def resnet50(tiny):
    sizes = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}
    config = hf.ResNetConfig(**sizes) if tiny else None
    return on_images(load(hf.AutoModelForImageClassification, "microsoft/resnet-50", config))


def roberta(tiny):
    config = hf.RobertaConfig(**ENCODER) if tiny else None
    return pooled(load(hf.AutoModel, "FacebookAI/roberta-base", config))


def mpnet(tiny):
    config = hf.MPNetConfig(**ENCODER) if tiny else None
    return pooled(load(hf.AutoModel, "sentence-transformers/all-mpnet-base-v2", config))


def llama_kv(tiny):
    config = hf.LlamaConfig(**ENCODER, num_key_value_heads=2) if tiny else None
    network = load(hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", config)
    return decoder(network.float(), positions=False)


def bert_classifier(tiny):
    config = hf.BertConfig(**ENCODER) if tiny else None
    repository = "textattack/bert-base-uncased-SST-2"
    network = load(hf.AutoModelForSequenceClassification, repository, config)
    recipe = Recipe(network, lambda ids, mask: network(ids, mask).logits, ["logits"])
    return recipe.tokens("input_ids", "attention_mask")


def t5_network(tiny):
    sizes = {
        "vocab_size": 100,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 48,
        "num_layers": 2,
        "num_heads": 4,
    }
    return load(hf.AutoModel, "google-t5/t5-small", hf.T5Config(**sizes) if tiny else None)


def t5_encoder(tiny):
    return pooled(t5_network(tiny).encoder)


def t5(tiny):
    network = t5_network(tiny)

    def forward(ids, mask, targets):
        return network(ids, mask, decoder_input_ids=targets, use_cache=False)[0]

    recipe = Recipe(network, forward, ["states"]).tokens("input_ids", "attention_mask")
    return recipe.tokens("decoder_input_ids", length=4, axes={0: "batch", 1: "target"})


def convnext(tiny):
    config = hf.ConvNextConfig(hidden_sizes=[8, 8, 16, 16], depths=[1] * 4) if tiny else None
    return on_images(load(hf.AutoModel, "facebook/convnext-tiny-224", config))


def segformer(tiny):
    sizes = {"hidden_sizes": [8, 16, 20, 32], "depths": [1] * 4, "decoder_hidden_size": 16}
    config = hf.SegformerConfig(**sizes) if tiny else None
    repository = "nvidia/segformer-b0-finetuned-ade-512-512"
    return on_images(load(hf.AutoModelForSemanticSegmentation, repository, config))


def dinov2(tiny):
    config = hf.Dinov2Config(**LAYERS, image_size=56) if tiny else None
    return on_images(load(hf.AutoModel, "facebook/dinov2-small", config))


BENCHMARKED = [minilm_pool, minilm_nomask, gpt2_kv, gpt2_kv_nopos, wav2vec2, resnet50]
OTHERS = [bert_classifier, roberta, mpnet, llama_kv, t5_encoder, t5, convnext, segformer, dinov2]
RECIPES = {make.__name__: make for make in BENCHMARKED + OTHERS}


def export(name, folder, tiny=False):
    architecture, _, exporter = name.rpartition("_")
    recipe, path = RECIPES[architecture](tiny), Path(folder) / f"{name}.onnx"
    examples, axes = zip(*recipe.inputs.values(), strict=True)
    options = {"dynamo": True, "dynamic_shapes": (axes,), "external_data": False}
    if exporter == "ts":
        named = dict(zip(recipe.inputs, axes, strict=True))
        options = {"dynamo": False, "dynamic_axes": named, "opset_version": 17}
    names = {"input_names": list(recipe.inputs), "output_names": recipe.outputs}
    with torch.no_grad():
        torch.onnx.export(Traced(recipe).eval(), examples, path, verbose=False, **names, **options)
    return path


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    everything = [f"{make.__name__}_{way}" for make in BENCHMARKED for way in ("ts", "dy")]
    for each in sys.argv[2:] or everything:
        print(export(each, sys.argv[1]))
