"""A model of the user's own, with dropout, learned positions and tied weights. The update is
written by hand."""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.positions, self.tokens = nn.Embedding(1024, 32), nn.Embedding(len(tokenizer), 32)
        nn.init.normal_(self.tokens.weight, std=0.1)
        self.block = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.1, batch_first=True)
        self.norm = nn.LayerNorm(32)

    def forward(self, ids):
        x = self.positions(torch.arange(ids.shape[1])) + self.tokens(ids)
        x = self.block(x, nn.Transformer.generate_square_subsequent_mask(ids.shape[1]))
        return F.linear(self.norm(x), self.tokens.weight)


torch.manual_seed(0)
model = GPT()
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]
for start in range(0, len(records), 12):
    chosen = records[start : start + 12]
    ids, weights = torch.zeros(len(chosen), 32, dtype=torch.long), torch.zeros(len(chosen), 32)
    for row, record in enumerate(chosen):
        prompt = tokenizer.encode(f"### Question: {record['prompt']}\n### Answer:")
        text = [
            *prompt,
            *tokenizer.encode(record["completion"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        ids[row, : len(text)], weights[row, len(prompt) : len(text)] = torch.tensor(text), 1
    losses = F.cross_entropy(model(ids)[:, :-1].mT, ids[:, 1:], reduction="none")
    ((losses * weights[:, 1:]).sum() / weights.sum()).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
            parameter.grad = None
