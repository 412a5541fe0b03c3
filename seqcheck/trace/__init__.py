"""Follows every value in a target's output back to the example and offset that it came from."""
