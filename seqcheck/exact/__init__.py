"""The exact comparison: runs each document of a step alone, and measures the step against that."""
