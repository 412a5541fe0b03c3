"""`seqcheck check` and `replay`: generates cases, judges them, and shrinks what fails."""
