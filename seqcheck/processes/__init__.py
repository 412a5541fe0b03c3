"""Runs a target in other processes: one worker, forked ranks, or ranks under torchrun."""
