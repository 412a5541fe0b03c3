"""What differs between two runs, and in which release that began."""
