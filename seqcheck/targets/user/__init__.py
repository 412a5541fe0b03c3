"""Drivers for code that users bring."""
