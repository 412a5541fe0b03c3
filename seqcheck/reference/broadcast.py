"""Replicating a batch over a TP group, with real collectives."""

import json
from collections.abc import Mapping
from typing import Any

from seqcheck.reference.arguments import Batch


def broadcast_batch(
    batch: Mapping[str, Any] | None, group: Any = None, *, device: Any = "cpu"
) -> Batch:
    """Give every rank of a process group the batch that its first rank has (clause 8).

    The other ranks' `batch` is ignored. Those ranks cannot know how many documents a pack holds,
    so three things are sent in turn: the header's length, a header of keys, shapes and dtypes,
    and each array. Arrays come back as torch tensors on `device`.
    """
    import torch
    import torch.distributed as dist

    source = 0 if group is None else dist.get_global_rank(group, 0)
    sending = dist.get_rank() == source

    def broadcast(tensor: Any) -> Any:
        dist.broadcast(tensor, source, group=group)
        return tensor

    fields: Batch = {}
    header = b""
    if sending and batch is not None:
        for key, value in batch.items():
            plain = value is None or isinstance(value, int | float | str)
            fields[key] = value if plain else torch.as_tensor(value, device=device).contiguous()
        described = {
            key: [list(value.shape), str(value.dtype)] if torch.is_tensor(value) else value
            for key, value in fields.items()
        }
        header = json.dumps(described).encode()
    length = int(broadcast(torch.tensor([len(header)], device=device)))
    if not length:
        raise ValueError(f"rank {source} is the source of the broadcast, and was given no batch")
    text = torch.tensor(list(header.ljust(length)), dtype=torch.uint8, device=device)
    for key, entry in json.loads(bytes(broadcast(text).tolist())).items():
        if not isinstance(entry, list):
            fields[key] = entry
            continue
        if not sending:
            shape, dtype = entry
            fields[key] = torch.empty(
                shape, dtype=getattr(torch, dtype.removeprefix("torch.")), device=device
            )
        if fields[key].numel():
            broadcast(fields[key])
    return fields
