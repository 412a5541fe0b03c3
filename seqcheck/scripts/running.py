"""How a script runs its recipe. These functions are pasted, so they follow a recipe's rules."""

import os
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any

from seqcheck.targets.recipe import Record


def stay_on_this_cpu() -> None:
    os.environ.update(CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")


def run(recipe: Callable[..., None], /, **arguments: Any) -> Record:
    """Run the recipe, and return its record without the live objects, which cannot be pickled."""
    record = Record()
    recipe(record, **arguments)
    return replace(record, trainer=None, accelerator=None, weights=[])


def run_on_ranks(
    size: int, timeout: int, recipe: Callable[..., None], /, **arguments: Any
) -> list[Record]:
    """Run the recipe on `size` forked CPU ranks, over loopback, and return each one's record."""
    import torch

    def main(rank: int, folder: str) -> None:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
        os.environ.update(LOCAL_WORLD_SIZE=str(size), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store = f"file://{folder}/store"
        patience = timedelta(seconds=timeout)
        backend = "nccl" if torch.cuda.is_available() else "gloo"  # Any GPU here is pretended.
        if backend == "nccl":
            torch.cuda.set_device(rank)
        torch.distributed.init_process_group(backend, store, patience, size, rank)
        torch.manual_seed(rank)
        torch.save(run(recipe, **arguments), f"{folder}/{rank}")
        torch.distributed.barrier()

    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(main, [folder], size, start_method="fork")
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(size)]
