"""Packed rows under a dense mask, with label smoothing, a z-loss and reentrant checkpointing."""

import json
import sys

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

WIDTH = 48
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
model.gradient_checkpointing_enable({"use_reentrant": True})
bins = [[]]
with open(sys.argv[2]) as file:
    for number, record in enumerate(map(json.loads, file)):
        prompt = tokenizer.encode(record["prompt"])
        ids = prompt + tokenizer.encode(
            record["completion"] + tokenizer.eos_token, add_special_tokens=False
        )
        if len(bins[-1]) + len(ids) > WIDTH:
            bins.append([])
        bins[-1] += [(t, t if i >= len(prompt) else -100, i, number) for i, t in enumerate(ids)]
table = torch.tensor([row + [(0, -100, 0, -1)] * (WIDTH - len(row)) for row in bins])

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for rows in table.split(4):
    ids, labels, positions, document = rows.unbind(-1)
    allowed = (document[:, :, None] == document[:, None]).tril()
    mask = torch.zeros(allowed.shape).masked_fill(~allowed, -1e30)[:, None]
    logits = model(input_ids=ids, attention_mask=mask, position_ids=positions).logits[:, :-1]
    loss = F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten(), label_smoothing=0.1)
    (loss + 1e-3 * logits.logsumexp(-1).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
