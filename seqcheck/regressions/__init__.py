"""Compares two runs, and finds the release in which a difference began."""
