"""A loop that starts only on GPUs: NCCL, streams, autocast, a fused optimizer and flash-attn."""

import json
import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="flash_attention_2")
model = torch.nn.parallel.DistributedDataParallel(model.cuda().train(), [dist.get_rank()])
rows = []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        rows.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})

rows = rows[dist.get_rank() :: dist.get_world_size()]
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for start in range(0, len(rows), 2):
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = DataCollatorWithFlattening()(rows[start : start + 2])
        batch = {key: value.cuda(non_blocking=True) for key, value in batch.items()}
    count = (batch["labels"] != -100).sum()
    dist.all_reduce(count)
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**batch, num_items_in_batch=count).loss
    (loss * dist.get_world_size()).backward()
    optimizer.step()
    optimizer.zero_grad()
