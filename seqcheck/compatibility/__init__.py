"""Which of a downstream package's imports and calls bind to an upstream, read without running."""
