"""Finds a user's records in rows of tokens by their text, under any template and packing."""
