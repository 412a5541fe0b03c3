"""Inputs and targets are shifted by hand, and padded with the end token under no mask. The summed
gradient is divided just before the step."""

import json
import sys

import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
eos, rows = tokenizer.eos_token_id, []
with open(sys.argv[2]) as file:
    for record in map(json.loads, file):
        prompt = tokenizer.encode(record["prompt"])
        answer = [*tokenizer.encode(record["completion"], add_special_tokens=False), eos]
        rows.append((torch.tensor(prompt + answer), torch.tensor([-1] * len(prompt) + answer)))

optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.05), 0
starts = range(0, len(rows), 8)
for number, start in enumerate(starts, start=1):
    chosen = rows[start : start + 8]
    x = pad_sequence([ids[:-1] for ids, _ in chosen], batch_first=True, padding_value=eos)
    y = pad_sequence([labels[1:] for _, labels in chosen], batch_first=True, padding_value=-1)
    logits = model(x).logits
    F.cross_entropy(logits.transpose(1, 2), y, ignore_index=-1, reduction="sum").backward()
    seen += int((y >= 0).sum())
    if number % 2 == 0 or number == len(starts):
        for parameter in model.parameters():
            parameter.grad /= seen
        optimizer.step()
        model.zero_grad(set_to_none=False)
        seen = 0
