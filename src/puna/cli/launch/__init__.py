"""Starts a coding agent against a puna server."""
