"""Megatron-Bridge's own `forward_step`, with its `get_batch` and loss, from its wheel."""

import sys
from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from megatron.core import utils

from seqcheck.core.errors import CannotCheck
from seqcheck.targets.driver import versions
from seqcheck.targets.megatron.entry import Batch
from seqcheck.targets.megatron.jobs import ONE_PACKED_ROW

FAKED = (
    "Megatron-Bridge's config, timers, LoRA and distillation are faked, so its validation of a "
    "job does not run; its batches are Megatron's, with the boundaries under Bridge's keys"
)
CHANGES = {"micro_batch_size": ONE_PACKED_ROW}
"""The changes to the options. Bridge packs a micro-batch into one row, in a collator not run
here."""


def load() -> dict[str, str]:
    """Import Megatron-Bridge, and return its version."""
    found = versions("megatron-bridge")
    if not found:
        raise CannotCheck(
            "bridge=true needs megatron-bridge. Pin it: --with megatron-bridge==VERSION."
        )
    import_bridge()
    return found


def import_bridge() -> Any:
    """Return Bridge's `gpt_step` module, with mocks for the modules that it does not need.

    The package's own `__init__` is not run, since it imports every model that Bridge has.
    """
    if "megatron.bridge" not in sys.modules:
        spec: Any = find_spec("megatron.bridge")
        sys.modules["megatron.bridge"] = module_from_spec(spec)
        own = "training.config training.state training.post_training.distillation peft.lora"
        names = [f"megatron.bridge.{name}" for name in (*own.split(), "data.packing.algorithms")]
        for name in (*names, "modelopt", "modelopt.torch", "modelopt.torch.distill"):
            sys.modules[name] = MagicMock(GPTDatasetConfig=type("GPTDatasetConfig", (), {}))
    step: Any = import_module("megatron.bridge.training.gpt_step")
    # Before 0.6.0 Bridge imports the THD index itself, so give it the stand-in that Megatron has.
    if hasattr(step, "is_te_min_version") and isinstance(utils.tex, SimpleNamespace):
        index: Any = utils.tex
        sys.modules["transformer_engine_torch"] = index
        step.is_te_min_version = lambda _: True
    return step


def bridge_step(args: Any, loader: Iterator[Batch], model: Any) -> Any:
    packing = SimpleNamespace(packed_sequence_size=args.seq_length) if args.sft else None
    dataset = SimpleNamespace(
        enable_offline_packing=args.sft,
        offline_packing_specs=packing,
        packed_sequence_specs=packing,
    )
    checks = SimpleNamespace(check_for_nan_in_loss=False, check_for_spiky_loss=False)
    config = SimpleNamespace(model=model.config, dataset=dataset, rerun_state_machine=checks)
    state = SimpleNamespace(cfg=config, timers=MagicMock(), straggler_timer=MagicMock())
    return import_bridge().forward_step(state, map(under_bridge_keys, loader), model)


def under_bridge_keys(batch: Batch) -> Batch:
    """Return the batch with its boundaries as Bridge's packed dataset gives them.

    They end with -1, and `cu_seqlens_argmin` holds the index of that.
    """
    if "cu_seqlens" not in batch:
        return batch
    offsets = batch["cu_seqlens"].unique_consecutive()
    return batch | {
        "cu_seqlens": torch.nn.functional.pad(offsets, (0, 1), value=-1)[None],
        "cu_seqlens_argmin": torch.tensor([[len(offsets)]]),
        "max_seqlen": batch["max_seqlen"][None],
    }
