"""The fused CPU runner for Llama-style models."""
