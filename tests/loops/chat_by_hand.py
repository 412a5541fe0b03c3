"""Conversations, under a template that is written by hand."""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).train()
pad = tokenizer.eos_token_id if tokenizer.pad_token is None else tokenizer.pad_token_id


def row_of(messages):
    ids = tokenizer.encode("")
    labels = [-100] * len(ids)
    for message in messages:
        header = tokenizer.encode(f"<{message['role']}>", add_special_tokens=False)
        body = tokenizer.encode(message["content"], add_special_tokens=False)
        is_trained = message["role"] == "assistant"
        body += [tokenizer.eos_token_id] * (message["role"] == "assistant")
        ids += header + body
        labels += [-100] * len(header) + (body if is_trained else [-100] * len(body))
    return torch.tensor(ids), torch.tensor(labels)


lines = Path(sys.argv[2]).read_text().splitlines()
rows = [row_of(json.loads(line)["messages"]) for line in lines]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for start in range(0, len(rows), 10):
    ids, labels = zip(*rows[start : start + 10], strict=True)
    ids = torch.nn.utils.rnn.pad_sequence(ids, True, pad)
    labels = torch.nn.utils.rnn.pad_sequence(labels, True, -100)
    F.cross_entropy(model(ids).logits[:, :-1].mT, labels[:, 1:]).backward()
    optimizer.step()
    optimizer.zero_grad()
