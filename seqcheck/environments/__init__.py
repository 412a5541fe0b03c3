"""Pinned releases, installed in cached folders that go before the user's own on PYTHONPATH."""
