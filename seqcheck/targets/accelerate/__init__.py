"""Accelerate's targets: its loaders and its parallelism."""
