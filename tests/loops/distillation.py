"""A student learns its teacher's distribution at each answer. The third argument is the teacher."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
tokenizer.pad_token = tokenizer.eos_token
student, teacher = (AutoModelForCausalLM.from_pretrained(sys.argv[n]) for n in (1, 3))
records = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
optimizer = torch.optim.SGD(student.train().parameters(), lr=0.01)
for start in range(0, len(records), 10):
    step = records[start : start + 10]
    texts = [r["prompt"] + r["completion"] + tokenizer.eos_token for r in step]
    ids, mask = tokenizer(texts, padding=True, return_tensors="pt").values()
    prompts = torch.tensor([len(tokenizer.encode(r["prompt"])) for r in step])
    live = (mask * (torch.arange(ids.shape[1]) >= prompts[:, None]))[:, 1:]
    with torch.no_grad():
        wanted = teacher(ids, mask).logits[:, :-1].log_softmax(-1)
    found = student(ids, mask).logits[:, :-1].log_softmax(-1)
    each = (found.exp() * (found - wanted)).sum(-1) * live
    (each.sum() / live.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
