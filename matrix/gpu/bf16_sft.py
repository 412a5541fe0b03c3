"""TRL's SFT in bf16, on one GPU if there is one: `python bf16_sft.py MODEL DATA OUTPUT`."""

import os
import sys

import torch
from datasets import load_dataset
from trl import SFTConfig, SFTTrainer

model, data, output = sys.argv[1:]
# A Trainer that sees several GPUs spreads its model or its batch over them.
os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
config = SFTConfig(
    output,
    bf16=True,
    use_cpu=not torch.cuda.is_available(),
    num_train_epochs=1,
    gradient_accumulation_steps=2,
    report_to="none",
)
SFTTrainer(model, config, train_dataset=load_dataset("json", data_files=data)["train"]).train()
