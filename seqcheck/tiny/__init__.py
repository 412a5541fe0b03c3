"""Real models and tokenizers that are small enough to build in a moment."""
