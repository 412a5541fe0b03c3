"""TRL's trainer on ranks, with the variables of `accelerate launch`. After the model and
the data come an engine, a layout, and the trainer's config as JSON."""

import json
import os
import sys

from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from seqcheck import Layout
from seqcheck.targets.trainer.engines import Engine, launch_rank

model, data, name, layout, config = sys.argv[1:]
engine = Engine(name, Layout.parse(layout))
launch_rank(engine.launch())
os.environ.pop("ACCELERATE_USE_CPU", None)
with open(data) as file:
    records = Dataset.from_list([json.loads(line) for line in file])
usual = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 1,
    "bf16": False,
    "save_strategy": "no",
    "report_to": "none",
}
args = SFTConfig(os.environ["SEQCHECK_OUTPUT"], **usual | json.loads(config))
trainer = SFTTrainer(model, args, train_dataset=records)
engine.confirm(trainer.accelerator)
trainer.train()
