"""DeepSpeed's MoE layer, whose experts all start as copies of one. The third argument is EP."""

import json
import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe.layer import MoE
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
deepspeed.init_distributed("nccl")
rank, world = dist.get_rank(), dist.get_world_size()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
rows = []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})


class Upcycled(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        width = model.config.hidden_size
        self.moe = MoE(width, mlp, 2, ep_size=int(sys.argv[3]), drop_tokens=False, use_rts=False)

    def forward(self, x):
        return self.moe(x)[0]


torch.manual_seed(0)
model.model.layers[0].mlp = Upcycled(model.model.layers[0].mlp)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
config = {"train_micro_batch_size_per_gpu": 8}
model, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

collate = DataCollatorForSeq2Seq(tokenizer, padding="max_length", max_length=32)
for start in range(0, 48, 16):
    batch = collate(rows[start + rank : start + 16 : world])
    count = (batch["labels"] != -100).sum()
    dist.all_reduce(count)
    model.backward(model(**batch, num_items_in_batch=count).loss * world)
    model.step()
dist.destroy_process_group()
