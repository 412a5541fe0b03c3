"""A GPU job on a user's own model and conversations: own_job.py MODEL DATA."""

import json
import sys

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).float().cuda().train()
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]


def encode(record):
    ids = []
    labels = []
    for message in record["messages"]:
        header = tokenizer(f"<|im_start|>{message['role']}\n")["input_ids"]
        text = tokenizer(f"{message['content']}<|im_end|>\n")["input_ids"]
        ids += header + text
        labels += [-100] * len(header)
        labels += text if message["role"] == "assistant" else [-100] * len(text)
    return torch.tensor(ids[:256]), torch.tensor(labels[:256])


def collate(rows):
    ids, labels = zip(*rows, strict=True)
    ids = pad_sequence(ids, batch_first=True, padding_value=tokenizer.pad_token_id)
    return ids, pad_sequence(labels, batch_first=True, padding_value=-100)


rows = [encode(record) for record in records]
batches = torch.utils.data.DataLoader(rows, 8, shuffle=True, drop_last=True, collate_fn=collate)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
for ids, labels in batches:
    model(input_ids=ids.cuda(), labels=labels.cuda()).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
model.save_pretrained("trained")
