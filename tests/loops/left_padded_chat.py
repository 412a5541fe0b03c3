"""A chat template, left padding and bf16 autocast, for two epochs, with an evaluation between."""

import json
import random
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]


def loss_of(records):
    chats = [
        [
            {"role": "user", "content": r["prompt"]},
            {"role": "assistant", "content": r["completion"]},
        ]
        for r in records
    ]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    ids, mask = tokenizer(
        texts, add_special_tokens=False, padding=True, return_tensors="pt"
    ).values()
    answers = torch.tensor(
        [len(tokenizer.encode(r["completion"], add_special_tokens=False)) + 1 for r in records]
    )
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - answers[:, None], -100)
    positions = (mask.cumsum(-1) - 1).clamp(min=0)
    with torch.autocast("cpu", torch.bfloat16):
        return model(ids, attention_mask=mask, position_ids=positions, labels=labels).loss


optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for epoch in range(2):
    random.Random(epoch).shuffle(records)
    for start in range(0, len(records), 16):
        loss_of(records[start : start + 16]).backward()
        optimizer.step()
        optimizer.zero_grad()
    print("validation", loss_of(records[:4]).item())
