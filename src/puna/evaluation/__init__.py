"""Runs a model on sample text to measure it: data files, generated text, perplexity and KL divergence."""
