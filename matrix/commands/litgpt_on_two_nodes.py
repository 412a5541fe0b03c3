"""litgpt's full fine-tuning, as two nodes of one GPU each: `python THIS MODEL DATA OUTPUT`.

It asks for a global batch of 8. litgpt loads only its own checkpoints, so one is made first.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import torch
from litgpt import GPT, Config
from litgpt.utils import save_config

model, data, output = sys.argv[1:]
checkpoint = Path(shutil.copytree(model, f"{output}/checkpoint"))
size = json.loads((checkpoint / "config.json").read_text())["vocab_size"]
config = Config("tiny", block_size=256, n_layer=2, n_embd=32, n_head=2, padded_vocab_size=size)
save_config(config, checkpoint)
torch.save(GPT(config).state_dict(), checkpoint / "lit_model.pth")

with socket.create_server(("127.0.0.1", 0)) as free:
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
command = f"""
    litgpt finetune_full {checkpoint} --num_nodes 2 --devices 1 --precision 32-true
    --out_dir {output}/out --train.global_batch_size 8 --train.micro_batch_size 4 --train.epochs 1
    --train.lr_warmup_steps 1 --data JSON --data.json_path {data} --data.val_split_fraction 0.2
    --data.mask_prompt true --data.num_workers 0
"""
nodes = [
    subprocess.Popen(command.split(), env=os.environ | place | {"NODE_RANK": node}) for node in "01"
]
sys.exit(max(abs(node.wait()) for node in nodes))
