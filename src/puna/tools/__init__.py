"""Tools for existing models: check, repair, diff, split, merge, show and bench."""
