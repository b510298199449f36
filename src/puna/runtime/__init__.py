"""Model loading, memory planning, and supervision of the worker processes that serve loaded models."""
