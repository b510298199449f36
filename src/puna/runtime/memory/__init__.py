"""Memory planning: which batch size, context length and GPU layer assignment fit under the memory limits."""
