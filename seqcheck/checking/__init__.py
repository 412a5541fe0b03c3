"""Checks and replays: from a user's request to a report."""
