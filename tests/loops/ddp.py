"""DDP with a DistributedSampler, and no_sync on all but the last micro-batch."""

import json
import sys
from contextlib import nullcontext
from itertools import islice

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

dist.init_process_group("gloo")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(AutoModelForCausalLM.from_pretrained(sys.argv[1]))
rows = []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

sampler = DistributedSampler(rows, seed=0)
batches = iter(DataLoader(rows, 6, sampler=sampler, collate_fn=DataCollatorForSeq2Seq(tokenizer)))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
while window := list(islice(batches, 2)):
    count = sum((batch["labels"] != -100).sum() for batch in window)
    dist.all_reduce(count)
    for batch in window:
        with nullcontext() if batch is window[-1] else model.no_sync():
            loss = model(**batch, num_items_in_batch=count).loss
            (loss * dist.get_world_size()).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
