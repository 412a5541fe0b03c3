"""The layout and the engine that a job will be launched with."""

from importlib import resources
from math import prod
from pathlib import Path
from typing import Any

from seqcheck.core import accelerate_config, files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.guarding import trainer as trainers
from seqcheck.preflighting.config import TrlConfig

_SAME_IN_DEEPSPEED = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", 8),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", 1),
}


def read(
    config: TrlConfig, accelerate: files.PathLike | None, unchecked: list[str]
) -> tuple[Layout, str, list[str]]:
    """The layout, the engine, and where DeepSpeed's file contradicts TRL's."""
    entries, deepspeed = config.entries, None
    if path := accelerate or _accelerate_file(config):
        launch = accelerate_config.read(path)
        layout, engine, deepspeed = launch.layout, launch.engine, launch.deepspeed
        if str(launch.entries.get("mixed_precision") or "no") != "no":
            unchecked.append("mixed precision: the tiny model trains in fp32")
    else:
        ranks = entries.get("num_processes") or prod(
            entries.get(key) or 1 for key in ("nproc_per_node", "nnodes")
        )
        layout, engine = Layout(dp=ranks), "ddp"
        if entries.get("fsdp"):
            engine = "fsdp2"
        elif ranks == 1 and not entries.get("deepspeed"):
            unchecked.append("more than one rank, since no Accelerate config was given")
    if own := entries.get("deepspeed"):
        deepspeed = (
            own
            if isinstance(own, dict)
            else files.read_json(config.find(str(own)), "DeepSpeed config")
        )
        engine = f"zero{accelerate_config.zero_stage(deepspeed, 2)}"
    if entries.get("parallelism_config"):
        raise CannotCheck(
            f"{config.path} has a parallelism_config. Preflight reads that from --accelerate."
        )
    conflicts = []
    for theirs, (ours, default) in _SAME_IN_DEEPSPEED.items():
        fixed, value = (deepspeed or {}).get(theirs), entries.get(ours, default)
        if fixed not in (None, "auto", value) and not entries.get("auto_find_batch_size"):
            conflicts.append(
                f"The DeepSpeed config has {theirs}={fixed!r:.20}, and the TRL config has "
                f"{ours}={value}. transformers refuses to train unless they agree."
            )
    return layout, engine, conflicts


def _accelerate_file(config: TrlConfig) -> Path | None:
    """TRL's command takes a path, or the name of an Accelerate config that TRL ships."""
    if not (name := config.entries.get("accelerate_config")):
        return None
    shipped = Path(str(resources.files("trl"))) / "accelerate_configs" / f"{name}.yaml"
    path = config.find(str(name))
    return shipped if shipped.is_file() and not path.is_file() else path


def of_trainer(trainer: Any, accelerate: files.PathLike | None) -> tuple[Layout, str]:
    if accelerate:
        launch = accelerate_config.read(accelerate)
        return launch.layout, launch.engine
    state, engine = trainer.accelerator.state, "ddp"
    if trainer.is_deepspeed_enabled:
        engine = f"zero{state.deepspeed_plugin.zero_stage}"
    elif trainer.is_fsdp_enabled:
        engine = f"fsdp{getattr(state.fsdp_plugin, 'fsdp_version', 1)}"
    return trainers.layout_of(trainer), engine
