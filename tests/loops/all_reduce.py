"""Data parallelism by hand. A rank with no rows left still takes part in the step."""

import json
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]

optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for start in range(0, len(records), 16):
    own, count = records[start + 8 * rank : start + 8 * rank + 8], torch.zeros(())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if own:
        texts = [r["prompt"] + r["completion"] + tokenizer.eos_token for r in own]
        ids, mask = tokenizer(texts, padding=True, return_tensors="pt").values()
        prompts = torch.tensor([len(tokenizer.encode(r["prompt"])) for r in own])
        live = (mask.bool() & (torch.arange(ids.shape[1]) >= prompts[:, None]))[:, 1:]
        logits = model(ids, mask).logits[:, :-1]
        torch.nn.functional.cross_entropy(
            logits[live], ids[:, 1:][live], reduction="sum"
        ).backward()
        count += live.sum()
    dist.all_reduce(count)
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= count
    optimizer.step()
dist.destroy_process_group()
