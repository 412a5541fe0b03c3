"""Megatron's targets: its datasets, its `get_batch` and a training step.

A module here that imports Megatron at its top is imported only once a driver has applied the
stand-ins.
"""
