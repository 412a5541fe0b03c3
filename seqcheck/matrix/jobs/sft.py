"""A short SFT job, as a user of Ulysses writes it."""

import sys

from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, data, output = sys.argv[1:]
config = SFTConfig(output, per_device_train_batch_size=1, pad_to_multiple_of=2, report_to="none")
dataset = load_dataset("json", data_files=data, split="train")
SFTTrainer(model, config, train_dataset=dataset).train()
