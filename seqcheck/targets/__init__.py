"""Targets: the code under test, and the drivers that run it and watch."""
