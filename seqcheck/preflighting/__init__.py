"""Checks a user's own job before it runs: its config, its layout and its whole dataset.

`config` reads the job's files, `data` loads and scans its records, and `job` puts the two together
and trains a tiny model. `preflight.py` is the entry.
"""
