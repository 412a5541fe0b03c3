"""Loads a job's records, lets the real trainer prepare them, and scans one epoch of batches."""
