"""The batch rules on real batches, whose tokens have no ids of their own to trace."""
