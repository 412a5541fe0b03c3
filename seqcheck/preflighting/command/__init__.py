"""Preflight for any trainer: its own command is run, scaled down, and its batches are read."""
