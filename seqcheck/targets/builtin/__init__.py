"""The built-in targets. Each module defines one `TARGET`, and imports its library lazily."""
