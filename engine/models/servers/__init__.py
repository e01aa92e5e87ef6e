"""Inference servers as runtimes: vLLM, SGLang and llama-server, each started and owned by whoever holds the model."""
