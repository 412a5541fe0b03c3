"""Checks a user's own job before it runs: its config, its layout and its whole dataset."""
