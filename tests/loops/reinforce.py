"""Samples four completions of each prompt, and trains on their advantages within the group."""

import json
import sys
from pathlib import Path

import torch
from seqcheck_reward import reward
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
torch.manual_seed(0)
for number, line in enumerate(Path(sys.argv[2]).read_text().splitlines()):
    prompt = json.loads(line)["prompt"]
    ids = torch.tensor([tokenizer.encode(prompt)] * 4)
    rows = model.generate(ids, do_sample=True, top_k=0, max_new_tokens=6, pad_token_id=0)
    sampled = rows[:, ids.shape[1] :]
    live = sampled != 0
    made = [row[own].tolist() for row, own in zip(sampled, live, strict=True)]
    rewards = torch.tensor(reward([prompt] * 4, tokenizer.batch_decode(made), completion_ids=made))
    advantages = rewards - rewards.mean()
    logits = model(rows, rows != 0).logits[:, ids.shape[1] - 1 : -1]
    logps = logits.log_softmax(-1).gather(2, sampled[..., None])[..., 0]
    (-(logps * advantages[:, None] * live).sum() / live.sum()).backward()
    optimizer.step()
    optimizer.zero_grad()
    print("step", number)
