"""Tiny random models with a real tokenizer."""

import functools

import torch
import transformers

from engine.models.tokenizer import Tokenizer

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_COMMON = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 2, "initializer_range": 0.3}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
# Sizes that fill whole vectors, as real models' do and the fused runner needs.
FUSED_SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
_GRANITE = {"embedding_multiplier": 12, "residual_multiplier": 0.26, "attention_multiplier": 0.02, "logits_scaling": 4}
_GRANITE_4 = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "shared_intermediate_size": 128,
    "position_embedding_type": "rope",
    "mamba_n_heads": 8,
}
ARCHITECTURES = {
    "granite": _LLAMA | FUSED_SIZES | _GRANITE,
    "granitemoehybrid": _LLAMA | FUSED_SIZES | _GRANITE | _GRANITE_4,
    "llama": _LLAMA | FUSED_SIZES,
    "qwen2": _LLAMA,
    "qwen3": _LLAMA | FUSED_SIZES,
    "mistral": _LLAMA | {"sliding_window": 24},
    "gemma3_text": _LLAMA | {"head_dim": 8, "sliding_window": 24},
    "mixtral": _LLAMA | {"num_local_experts": 3},
    "gemma2": _LLAMA | {"head_dim": 8, "sliding_window": 24},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 2048},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


@functools.cache
def tokenizer():
    return Tokenizer(SMALL)


def save_tiny(folder, architecture="llama", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(architecture, **_COMMON | ARCHITECTURES[architecture] | changes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().hf.save_pretrained(folder)
    return str(folder)


def plain_model(path, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **options).eval()


def plain_generate(model, prompt, max_tokens):
    ids = torch.tensor([tokenizer().encode(prompt)])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False)
    return tokenizer().decode([token for token in output[0, ids.shape[1] :].tolist() if token != 2])
