"""`python THIS MODEL OUTPUT ARGUMENTS` makes a checkpoint in litgpt's format, and fine-tunes it."""

import json
import os
import shutil
import sys
from pathlib import Path

import torch
from litgpt import GPT, Config
from litgpt.utils import save_config

model, output, *arguments = sys.argv[1:]
checkpoint = Path(shutil.copytree(model, f"{output}/checkpoint", dirs_exist_ok=True))
size = json.loads((checkpoint / "config.json").read_text())["vocab_size"]
config = Config("tiny", block_size=256, n_layer=2, n_embd=32, n_head=2, padded_vocab_size=size)
save_config(config, checkpoint)
torch.manual_seed(0)
torch.save(GPT(config).state_dict(), checkpoint / "lit_model.pth")
os.execvp("litgpt", ["litgpt", "finetune_full", checkpoint, f"--out_dir={output}/out", *arguments])
