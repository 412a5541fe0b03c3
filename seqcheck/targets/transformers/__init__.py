"""The targets of transformers: its collators, Trainer, architectures and chat templates."""
