"""Explains results to people."""
