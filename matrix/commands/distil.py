"""TRL's on-policy distillation: `python distil.py MODEL TEACHER DATA OUTPUT`."""

import sys

from datasets import load_dataset
from trl.experimental.distillation import DistillationConfig, DistillationTrainer

model, teacher, data, output = sys.argv[1:]
config = DistillationConfig(
    output,
    max_completion_length=6,
    per_device_train_batch_size=4,
    num_train_epochs=1,
    use_cpu=True,
    bf16=False,
    report_to="none",
)
dataset = load_dataset("json", data_files=data, split="train")
DistillationTrainer(model, teacher, config, train_dataset=dataset).train()
