"""DPO, whose weights no rule knows. The third argument is the size of a micro-batch."""

import copy
import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
frozen, size = copy.deepcopy(model).requires_grad_(False), int(sys.argv[3])
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]


def logps(model, pairs, side):
    texts = [pair["prompt"] + pair[side] + tokenizer.eos_token for pair in pairs]
    ids, mask = tokenizer(texts, padding=True, return_tensors="pt").values()
    prompts = torch.tensor([len(tokenizer.encode(pair["prompt"])) for pair in pairs])
    live = mask * (torch.arange(ids.shape[1]) >= prompts[:, None])
    each = model(ids, mask).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    return (each * live[:, 1:]).sum(-1)


optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
for start in range(0, len(records), 8):
    step = records[start : start + 8]
    parts = [step[first : first + size] for first in range(0, len(step), size)]
    for pairs in parts:
        good, bad = (
            logps(model, pairs, s) - logps(frozen, pairs, s) for s in ("chosen", "rejected")
        )
        losses = -torch.nn.functional.logsigmoid(0.1 * (good - bad))
        (losses.sum() / len(step)).backward()
    optimizer.step()
    optimizer.zero_grad()
