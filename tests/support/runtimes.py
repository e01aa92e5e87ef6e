"""Inference servers for tests: the real llama-server with a tiny model, and stand-ins for vLLM and SGLang."""

import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from engine.core.concurrency import run_to_end
from engine.models.plan import plan_model
from engine.models.servers.backend import ServerBackend
from engine.models.settings import ModelSettings
from engine.models.text import TextRequest

needs_llama = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama-server is not on the PATH")


def write_gguf(folder, path):
    """The float32 GGUF of a Llama that `save_tiny` wrote."""
    import gguf
    from safetensors.numpy import load_file

    config = json.loads(Path(folder, "config.json").read_text())
    words = json.loads(Path(folder, "tokenizer.json").read_text())
    special, width = {token["id"] for token in words["added_tokens"]}, config["head_dim"]
    tokens = sorted(words["model"]["vocab"], key=words["model"]["vocab"].get)
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(width)
    writer.add_value_length(width)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_parameters"]["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType["CONTROL" if id in special else "NORMAL"] for id in range(len(tokens))])
    writer.add_token_merges([" ".join(pair) for pair in words["model"]["merges"]])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, data in load_file(Path(folder, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbouring pairs, not the two halves of a head.
            data = data.reshape(-1, 2, width // 2, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, (".weight",)), data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(path)


def start_backend(tokenizer, **settings):
    plan = plan_model(ModelSettings(format="toolllama", **settings))
    return ServerBackend(plan.settings, plan.checkpoint, tokenizer, threads=1)


def generate(backend, prompt="Hello", max_tokens=16, **more):
    return run_to_end(backend.generate(TextRequest(prompt=prompt, max_tokens=max_tokens, **more)))


def llama_servers(gguf):
    """The processes that serve this file, which a test has made for itself."""
    found = psutil.process_iter(["name", "cmdline"])
    return [each for each in found if each.info["name"] == "llama-server" and gguf in (each.info["cmdline"] or ())]


def lives(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class StandIn:
    """A program in `folder` that acts as `stand_in.py` describes."""

    def __init__(self, runtime, folder):
        self._folder, self.program = folder, folder / runtime
        script = Path(__file__).with_name("stand_in.py")
        self.program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -I -S "{script}" {runtime} "{folder}" "$@"\n')
        self.program.chmod(0o700)
        self.settings = {"runtime": runtime, "server_program": self.program}
        self.will()

    def will(self, *replies, start=None):
        (self._folder / "requests").write_text("")
        (self._folder / "script").write_text(json.dumps({"replies": replies, "start": start}))

    def go(self):
        (self._folder / "go").touch()

    def noted(self, name):
        file = self._folder / name
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []
