"""The current findings in DeepSpeed's Ulysses adapter, shown without seqcheck.

A world of one rank is enough. It runs in a process of its own, since DeepSpeed keeps global state.
"""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import sys, deepspeed, torch
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPDataLoaderAdapter
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=0, world_size=1)
deepspeed.init_distributed("gloo")

def adapter(**options):
    collate = DataCollatorForLanguageModeling(0, return_position_ids=True, **options)
    loader = torch.utils.data.DataLoader([{"input_ids": [5, 6]}] * 3, collate_fn=collate)
    return UlyssesSPDataLoaderAdapter(loader, 0, torch.distributed.group.WORLD, 1, "cpu")

# As Trainer does: each epoch asks for len() batches, and gives up a step on StopIteration.
padded = adapter()
for epoch in range(2):
    batches = iter(padded)
    print("epoch", epoch, sum(next(batches, None) is not None for _ in range(len(padded))))
try:
    next(adapter(padding_free=True))
except IndexError:
    print("flat: IndexError")
"""


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    store = tmp_path_factory.mktemp("gloo") / "store"
    variables = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.check_output(
        [sys.executable, "-c", SCRIPT, store], env=variables, text=True, timeout=300
    )


def test_the_second_epoch_is_a_batch_short(output):
    assert "epoch 0 3\nepoch 1 2\n" in output


def test_a_flat_batch_crashes_the_adapter(output):
    assert "flat: IndexError" in output
