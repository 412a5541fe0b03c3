"""Checks a user's own job before it runs: its config, its layout and its whole dataset.

For a TRL job, `config` reads its files, `data` loads and scans its records, and `job` puts the two
together and trains a tiny model. `command` runs any other job, and `matching` finds its records in
its rows. `preflight.py` is the entry.
"""
