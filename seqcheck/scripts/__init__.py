"""Scripts that show a finding in a built-in target without seqcheck."""
