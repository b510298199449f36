"""Imports, converts and quantizes models: the implementation of `puna create` and `puna convert`."""
