"""Structured output: JSON Schemas, grammars and tool calls, enforced with llguidance's token masks and a validator.

Only `interface` is imported at startup. The other modules load llguidance, so they are imported on first use.
"""
