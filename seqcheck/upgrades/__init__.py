"""What an upgrade changes: `diff`, `compare`, `bisect`, and the static check of `calls`."""
