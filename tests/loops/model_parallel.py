"""One model over two ranks. The third argument is `tp` or `pp`."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

dist.init_process_group("gloo")
torch.manual_seed(0)
first = nn.Sequential(nn.Embedding(99, 16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
last = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 99))
if sys.argv[3] == "tp":
    plan = {"1": ColwiseParallel(), "3": RowwiseParallel()}
    parallelize_module(first, dist.init_device_mesh("cpu", (2,)), plan)
optimizer = torch.optim.SGD([*first.parameters(), *last.parameters()], lr=0.1, foreach=False)


def backward(hidden, ids):
    nn.functional.cross_entropy(last(hidden)[:, :-1].mT, ids[:, 1:]).backward()


for ids in torch.randint(99, (3, 2, 12)):
    passed = torch.zeros(2, 12, 16)
    if sys.argv[3] == "tp":
        backward(first(ids), ids)
    elif dist.get_rank() == 0:
        dist.send((hidden := first(ids)).detach(), 1)
        dist.recv(passed, 1)
        hidden.backward(passed)
    else:
        dist.recv(passed, 0)
        backward(passed.requires_grad_(), ids)
        dist.send(passed.grad, 0)
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
