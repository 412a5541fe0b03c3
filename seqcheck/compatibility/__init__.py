"""Checks a downstream package's imports and calls against an upstream's source, statically."""
