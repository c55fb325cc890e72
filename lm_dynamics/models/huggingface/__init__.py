"""Causal language models of the `transformers` library: transformers and state-space models."""
