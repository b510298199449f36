"""Integrations with other systems. Each requires its own extra."""
