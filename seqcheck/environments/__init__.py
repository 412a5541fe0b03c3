"""Pinned releases, installed in cached folders that lie over the user's own environment."""
