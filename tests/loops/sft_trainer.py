"""TRL's trainer on CPU ranks, with the stand-ins that those need. The arguments after the model and
the data are an engine, a layout, and the trainer's config as JSON."""

import json
import os
import sys

import torch.distributed as dist
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from seqcheck import Layout
from seqcheck.stand_ins import cpu_patches
from seqcheck.targets.trainer.engines import Engine, launch_rank

dist.init_process_group("gloo")
model, data, name, layout, config = sys.argv[1:]
engine = Engine(name, Layout.parse(layout))
if engine.is_deepspeed:
    cpu_patches.for_ulysses()
if engine.layout.cp > 1:
    cpu_patches.for_ring_attention()
launch_rank(**engine.launch())
with open(data) as file:
    records = Dataset.from_list([json.loads(line) for line in file])
usual = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "bf16": False,
    "ddp_backend": "gloo",
    "save_strategy": "no",
    "report_to": "none",
}
args = SFTConfig(os.environ["SEQCHECK_OUTPUT"], **usual | json.loads(config))
trainer = SFTTrainer(model, args, train_dataset=records)
engine.confirm(trainer.accelerator)
trainer.train()
