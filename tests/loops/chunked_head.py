"""The head runs in chunks on a detached hidden state, inside an optimizer's closure. Only an
adapter is trained, and its gradient is clipped by hand."""

import json
import sys

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 4, bias=False)
        self.up = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1]).requires_grad_(False)
for layer in model.model.layers:
    layer.self_attn.v_proj = Adapted(layer.self_attn.v_proj)
trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
optimizer = torch.optim.SGD(trained, lr=0.1, momentum=0.9)
with open(sys.argv[2]) as file:
    records = [json.loads(line) for line in file]


def closure():
    optimizer.zero_grad()
    texts = [r["prompt"] + r["completion"] + tokenizer.eos_token for r in chosen]
    ids, mask = tokenizer(texts, padding=True, return_tensors="pt").values()
    prompts = torch.tensor([len(tokenizer.encode(r["prompt"])) for r in chosen])
    live = mask.bool() & (torch.arange(ids.shape[1]) >= prompts[:, None])
    targets = ids.masked_fill(~live, -100).roll(-1, 1).flatten()
    embedded = model.get_input_embeddings()(ids)
    hidden = model.model(inputs_embeds=embedded, attention_mask=mask)[0]
    detached = hidden.detach().requires_grad_()
    for part, wanted in zip(detached.flatten(0, 1).split(64), targets.split(64), strict=True):
        (F.cross_entropy(model.lm_head(part), wanted, reduction="sum") / live.sum()).backward()
    hidden.backward(detached.grad)
    norm = torch.cat([parameter.grad.flatten() for parameter in trained]).norm()
    for parameter in trained:
        parameter.grad *= min(1, 0.05 / norm)


for start in range(0, len(records), 16):
    chosen = records[start : start + 16]
    optimizer.step(closure)
