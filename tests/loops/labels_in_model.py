"""The model computes the loss. A DataLoader shuffles, and the step's targets are counted first."""

import json
import sys
from itertools import islice

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]


def collate(records):
    prompts = tokenizer([r["prompt"] for r in records]).input_ids
    texts = [r["prompt"] + r["completion"] + tokenizer.eos_token for r in records]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    for row, prompt in zip(labels, prompts, strict=True):
        row[: len(prompt)] = -100
    return {**batch, "labels": labels}


torch.manual_seed(0)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = iter(DataLoader(records, batch_size=8, shuffle=True, collate_fn=collate))
while window := list(islice(batches, 2)):
    count = sum((batch["labels"] != -100).sum() for batch in window)
    for batch in window:
        model(**batch, num_items_in_batch=count).loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
