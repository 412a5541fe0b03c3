"""Drives every function of seqcheck.reference, so that the rules judge it like any other."""
