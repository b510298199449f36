"""The interactive chat of `puna run`, and the printing of streamed replies."""
