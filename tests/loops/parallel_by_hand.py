"""TP, SP, PP, EP and DP, all written by hand. The third argument is a layout, such as `tp=2,pp=2`.

`sp=1` adds Megatron's sequence parallelism to TP, and `ep=1` spreads experts over the DP ranks.
"""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import nn

dist.init_process_group("gloo")
given = {name: int(size) for name, size in (part.split("=") for part in sys.argv[3].split(","))}
TP, PP, SP, EP = given.get("tp", 1), given.get("pp", 1), given.get("sp"), given.get("ep")
mesh = dist.init_device_mesh(
    "cpu", (PP, dist.get_world_size() // (TP * PP), TP), mesh_dim_names=("pp", "dp", "tp")
)
pp_group, dp_group, tp_group = mesh.get_all_groups()
stage, dp_rank, tp_rank = mesh.get_coordinate()
DP = dp_group.size()
IS_FIRST, IS_LAST = stage == 0, stage == PP - 1
VOCABULARY = json.loads(Path(sys.argv[1], "config.json").read_text())["vocab_size"]
SLICE = VOCABULARY // TP
WIDTH, LENGTH, HEADS, EOS = 32, 36, 4, 1


def summed(x, group):
    x = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(x, group=group)
    return x


def gathered(x, group, axis):
    parts = [torch.empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts, axis)


def scattered(x, group, axis):
    return summed(x, group).chunk(group.size(), axis)[group.rank()]


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forth, back):
        ctx.back = back
        return forth(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def enter(x):
    if SP:
        return Exchange.apply(
            x, lambda x: gathered(x, tp_group, 1), lambda g: scattered(g, tp_group, 1)
        )
    return Exchange.apply(x, torch.clone, lambda g: summed(g, tp_group))


def leave(x):
    if SP:
        return Exchange.apply(
            x, lambda x: scattered(x, tp_group, 1), lambda g: gathered(g, tp_group, 1)
        )
    return Exchange.apply(x, lambda x: summed(x, tp_group), torch.clone)


def split(rows, columns, axis):
    """Return a linear layer with this TP rank's part of a matrix."""
    part = (torch.randn(rows, columns) / columns**0.5).chunk(TP, axis)[tp_rank].clone()
    layer = nn.Linear(*part.shape[::-1], bias=False)
    layer.weight = nn.Parameter(part)
    return layer


class Experts(nn.Module):
    """Each DP rank holds one expert, and is sent the tokens of all."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, DP, bias=False)
        self.expert = [nn.Linear(WIDTH, WIDTH) for _ in range(DP)][dp_rank]

    def forward(self, x):
        gates = self.router(x).softmax(-1)
        both = Exchange.apply(
            torch.cat([x, gates], -1),
            lambda x: gathered(x, dp_group, 0),
            lambda g: scattered(g, dp_group, 0),
        )
        own = self.expert(both[..., :WIDTH]).tanh() * both[..., WIDTH + dp_rank, None]
        return Exchange.apply(
            own, lambda x: scattered(x, dp_group, 0), lambda g: gathered(g, dp_group, 0)
        )


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = split(3 * WIDTH, WIDTH, 0)
        self.out = split(WIDTH, WIDTH, 1)
        self.experts = Experts() if EP else None

    def forward(self, x, mask):
        q, k, v = self.qkv(enter(self.norm(x))).unflatten(-1, (HEADS // TP, -1)).chunk(3, -1)
        seen = F.scaled_dot_product_attention(*(t.transpose(1, 2) for t in (q, k, v)), mask)
        x = x + leave(self.out(seen.transpose(1, 2).flatten(2)))
        return x + self.experts(x) if self.experts else x


class Stage(nn.Module):
    """The embedding and the head are tied, though they may be on different stages."""

    def __init__(self):
        super().__init__()
        table = split(VOCABULARY, WIDTH, 0)
        if IS_FIRST:
            self.embedding = nn.Embedding(SLICE, WIDTH)
            self.embedding.weight = table.weight
        blocks = [Block() for _ in range(max(PP, 2))]
        self.blocks = nn.ModuleList(blocks if PP == 1 else [blocks[stage]])
        if IS_LAST:
            self.norm = nn.LayerNorm(WIDTH)
            self.head = table

    def forward(self, x, mask):
        if IS_FIRST:
            is_own = x // SLICE == tp_rank
            x = leave(self.embedding(x % SLICE * is_own) * is_own[..., None])
        for block in self.blocks:
            x = block(x, mask)
        return self.head(enter(self.norm(x))) if IS_LAST else x


def cross_entropy(logits, labels):
    def total(x):
        return Exchange.apply(x, lambda x: summed(x, tp_group), torch.clone)

    own = logits.gather(-1, labels[..., None] % SLICE)[..., 0] * (labels // SLICE == tp_rank)
    normaliser = total(logits.exp().sum(-1)).log()
    return ((normaliser - total(own)) * (labels >= 0)).sum()


def collate(records):
    """Return ids, labels and a mask, with two records packed in each row."""
    ids = torch.zeros(len(records) // 2, LENGTH, dtype=torch.long)
    labels, documents = torch.full_like(ids, -100), torch.zeros_like(ids)
    for number, record in enumerate(records):
        prompt, answer = (tokenizer.encode(record[key]).ids for key in ("prompt", "completion"))
        row, start = number // 2, int(documents[number // 2].count_nonzero())
        stop = start + len(prompt) + len(answer) + 1
        ids[row, start:stop] = torch.tensor([*prompt, *answer, EOS])
        labels[row, stop - len(answer) - 2 : stop - 1] = torch.tensor([*answer, EOS])
        documents[row, start:stop] = number + 1
    return ids, labels, (documents[:, :, None] == documents[:, None]).tril()[:, None]


def train(batches, count):
    """Run all forward passes, and then all backward passes."""
    passes = []
    for ids, labels, mask in batches:
        x = ids
        if not IS_FIRST:
            x = torch.empty(len(ids), LENGTH // TP if SP else LENGTH, WIDTH)
            dist.recv(x, group=pp_group, group_src=stage - 1)
            x.requires_grad_()
        y = model(x, mask)
        if IS_LAST:
            y = cross_entropy(y, labels) / count
        else:
            dist.send(y.detach().contiguous(), group=pp_group, group_dst=stage + 1)
        passes.append((x, y))
    for x, y in passes:
        gradient = torch.ones(y.shape)
        if not IS_LAST:
            dist.recv(gradient, group=pp_group, group_src=stage + 1)
        y.backward(gradient)
        if not IS_FIRST:
            dist.send(x.grad, group=pp_group, group_dst=stage - 1)


def synchronise():
    for name, parameter in model.named_parameters():
        if ".expert." not in name:
            dist.all_reduce(parameter.grad, group=dp_group)
        if SP and ("norm" in name or "experts" in name):
            dist.all_reduce(parameter.grad, group=tp_group)
    if PP > 1:
        table = model.embedding if IS_FIRST else model.head if IS_LAST else None
        gradient = table.weight.grad if table else torch.zeros(SLICE, WIDTH)
        dist.all_reduce(gradient, group=pp_group)


torch.manual_seed(0)
model = Stage()
tokenizer = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json")
records = [json.loads(line) for line in Path(sys.argv[2]).read_text().splitlines()]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for start in range(0, len(records), 16):
    own = records[start : start + 16][dp_rank::DP]
    batches = [collate(own[at : at + 4]) for at in range(0, len(own), 4)]
    count = summed(sum((labels >= 0).sum() for _, labels, _ in batches), dp_group)
    train(batches, count)
    synchronise()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
