"""A small model under torch's own tensor and pipeline parallelism, on packed rows.

torchrun --nproc-per-node 4 tp_pp.py MODEL DATA --tp 2 --pp 2
"""

import argparse
import json
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.distributed import pipelining
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

parser = argparse.ArgumentParser()
parser.add_argument("model", help="a folder with config.json and tokenizer.json")
parser.add_argument("data", help="prompts and completions, a multiple of 16 of them")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--schedule", default="1F1B")
args = parser.parse_args()
config = json.loads(Path(args.model, "config.json").read_text())
WIDTH, HEAD, LENGTH, MICRO_BATCHES = 32, 8, 36, 4


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, 3 * HEAD)).transpose(1, 2).chunk(3, -1)
        seen = F.scaled_dot_product_attention(q, k, v, mask)
        return x + self.out(seen.transpose(1, 2).flatten(2))


class ModelStage(nn.Module):  # type: ignore[misc]
    def __init__(self, number: int, count: int) -> None:
        super().__init__()
        torch.manual_seed(number)
        self.embedding = nn.Embedding(config["vocab_size"], WIDTH) if number == 0 else None
        self.block = Block()
        self.head = nn.Linear(WIDTH, config["vocab_size"]) if number == count - 1 else None

    def forward(self, x: Tensor, documents: Tensor) -> Tensor:
        mask = (documents[:, :, None] == documents[:, None]).tril()[:, None]
        x = self.block(self.embedding(x) if self.embedding else x, mask)
        return self.head(x) if self.head else x


def parallelized(stage: ModelStage) -> nn.Module:
    plan = {"block.qkv": ColwiseParallel(), "block.out": RowwiseParallel()}
    if stage.embedding:
        plan["embedding"] = RowwiseParallel(input_layouts=Replicate())
    if stage.head:
        plan["head"] = ColwiseParallel(output_layouts=Shard(-1))
    return parallelize_module(stage.to(device), mesh["tp"], plan)


def loss_of(logits: Tensor, labels: Tensor) -> Tensor:
    logits = DTensor.from_local(logits.flatten(0, 1), mesh["tp"], [Shard(1)])
    # A zero-bubble schedule detaches the loss in place, which a view does not allow.
    return F.cross_entropy(logits, labels.flatten(), reduction="sum").to_local().clone()


def collate(records: list[dict[str, str]]) -> tuple[Tensor, Tensor, Tensor]:
    """Return ids, labels and each token's document, with two records in each row."""
    ids = torch.zeros(len(records) // 2, LENGTH, dtype=torch.long)
    labels = torch.full_like(ids, -100)
    documents = torch.zeros_like(ids)
    for number, record in enumerate(records):
        prompt = tokenizer.encode(record["prompt"]).ids
        answer = [
            *tokenizer.encode(record["completion"], add_special_tokens=False).ids,
            config["eos_token_id"],
        ]
        row = number // 2
        start = int(documents[row].count_nonzero())
        stop = start + len(prompt) + len(answer)
        ids[row, start:stop] = torch.tensor(prompt + answer)
        labels[row, stop - len(answer) - 1 : stop - 1] = torch.tensor(answer)
        documents[row, start:stop] = number + 1
    return ids.to(device), labels.to(device), documents.to(device)


device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
mesh = dist.init_device_mesh(device.type, (args.pp, args.tp), mesh_dim_names=("pp", "tp"))
rank = mesh["pp"].get_local_rank()
kind = getattr(pipelining, f"Schedule{args.schedule}")
is_single = issubclass(kind, pipelining.schedules.PipelineScheduleSingle)
count = args.pp if is_single else 2 * args.pp
second = count - 1 - rank if "ZBV" in args.schedule else rank + args.pp
numbers = [rank] if is_single else [rank, second]
model = nn.ModuleList(parallelized(ModelStage(number, count)) for number in numbers)
stages = [
    pipelining.PipelineStage(part, number, count, device, group=mesh["pp"].get_group())
    for part, number in zip(model, numbers, strict=True)
]
schedule = kind(stages[0] if is_single else stages, MICRO_BATCHES, loss_of, scale_grads=False)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
tokenizer = Tokenizer.from_file(f"{args.model}/tokenizer.json")
records = [json.loads(line) for line in Path(args.data).read_text().splitlines()]

for start in range(0, len(records), 16):
    ids, labels, documents = collate(records[start : start + 16])
    with loss_parallel():
        schedule.step(*[ids] if rank == 0 else [], target=labels, documents=documents)
    for parameter in model.parameters():
        parameter.grad /= int((labels >= 0).sum())
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
