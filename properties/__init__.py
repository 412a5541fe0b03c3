"""Hypothesis properties of a training data path, one file for each chapter of the specification."""
