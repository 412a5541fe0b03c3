"""A small model of the user's own, on one rank or several. It needs no transformers."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import nn

rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if world > 1:
    dist.init_process_group("gloo")
tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 32, bias=False)

    def forward(self, x):
        column = torch.arange(x.shape[1])
        hidden = column > column[:, None]
        return x + self.down(F.scaled_dot_product_attention(*self.up(x).chunk(3, -1), ~hidden))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(tokenizer.get_vocab_size(), 32)
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.norm = nn.RMSNorm(32)
        self.head = nn.Linear(32, tokenizer.get_vocab_size(), bias=False)

    def trunk(self, ids):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)

    def forward(self, ids):
        return self.head(self.trunk(ids))


def row_of(record):
    prompt = tokenizer.encode(record["prompt"]).ids
    answer = [*tokenizer.encode(record["completion"], add_special_tokens=False).ids, 1]
    return torch.tensor(prompt + answer), torch.tensor([-100] * (len(prompt) - 1) + answer + [-100])


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
rows = [row_of(json.loads(line)) for line in Path(sys.argv[2]).read_text().splitlines()]
for start in range(0, len(rows), 8):
    step = rows[start : start + 8]
    ids = nn.utils.rnn.pad_sequence([ids for ids, _ in step[rank::world]], True, 0)
    labels = nn.utils.rnn.pad_sequence([labels for _, labels in step[rank::world]], True, -100)
    loss = F.cross_entropy(model(ids).mT, labels)
    loss = loss * (labels >= 0).sum() / sum((each >= 0).sum() for _, each in step)
    loss.backward()
    for parameter in model.parameters():
        if world > 1:
            dist.all_reduce(parameter.grad)
    optimizer.step()
    model.zero_grad()
