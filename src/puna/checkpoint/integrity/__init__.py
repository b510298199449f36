"""Detects corrupt weights while they are read, with per-tensor checksums and a scan of their values."""
