"""Reads a job's TRL config, launcher and model files, and notes what TRL would stop on."""
