"""Judges real batches, whose tokens cannot be traced: one batch, or a job as it trains."""
