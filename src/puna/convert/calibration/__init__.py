"""Runs a model on calibration text one layer at a time, to measure its activations and each tensor's sensitivity."""
