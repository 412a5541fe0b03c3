"""The data that every other package shares: cases, fields, options, observations and results."""
