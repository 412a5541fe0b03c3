"""`seqcheck run`: any training command, judged by what its gradient trains."""
