"""Two trainers that ask whether Ulysses is on. The first breaks on releases that it allows."""

from transformers import Trainer


class Unguarded(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        config = self.accelerator.parallelism_config
        self.under_ulysses = config is not None and config.sp_enabled


class Guarded(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        config = getattr(self.accelerator, "parallelism_config", None)
        self.under_ulysses = getattr(config, "sp_enabled", False)
