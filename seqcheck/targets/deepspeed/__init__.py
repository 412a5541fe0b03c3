"""DeepSpeed's own target. ZeRO is an engine of the trainers, in `targets/trainer/`."""
