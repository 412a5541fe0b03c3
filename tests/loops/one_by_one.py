"""One example at a time, through torch.autograd.grad, with two optimizers and a temperature."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
parameters = list(model.parameters())
optimizers = [
    torch.optim.SGD([p for p in parameters if p.ndim == 2], lr=0.05),
    torch.optim.Adam([p for p in parameters if p.ndim == 1]),
]
with open(sys.argv[2]) as file:
    rows = [
        (
            tokenizer.encode(r["prompt"], add_special_tokens=False),
            tokenizer.encode(r["completion"] + tokenizer.eos_token, add_special_tokens=False),
        )
        for r in map(json.loads, file)
    ]

for start in range(0, len(rows), 16):
    chosen = rows[start : start + 16]
    count = sum(len(answer) for _, answer in chosen)
    totals = [torch.zeros_like(parameter) for parameter in parameters]
    for prompt, answer in chosen:
        ids = torch.tensor([[tokenizer.bos_token_id, *prompt, *answer]])
        logits = model(ids, logits_to_keep=len(answer) + 1).logits[0, :-1] / 0.7
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(answer))
        gradients = torch.autograd.grad(loss * len(answer) / count, parameters)
        totals = [total + each for total, each in zip(totals, gradients, strict=True)]
    for parameter, total in zip(parameters, totals, strict=True):
        parameter.grad = total
    for optimizer in optimizers:
        optimizer.step()
