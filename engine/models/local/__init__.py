"""The local runtime: a Hugging Face causal model with a prefix cache and continuous batching."""
