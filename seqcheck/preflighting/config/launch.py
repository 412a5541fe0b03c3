"""The layout and the engine that a job will be launched with."""

from pathlib import Path
from typing import Any

import torch

from seqcheck.core import accelerate_config, files
from seqcheck.core.accelerate_config import whole_number
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.guarding.trainer import layout_of
from seqcheck.preflighting.config.job_kinds import trl_folder
from seqcheck.preflighting.config.trl_config import TrlConfig, require_utf_8
from seqcheck.targets.driver import at_least

_SAME_IN_DEEPSPEED = {
    "train_micro_batch_size_per_gpu": ("per_device_train_batch_size", 8),
    "gradient_accumulation_steps": ("gradient_accumulation_steps", 1),
}
_ONE_FOR_EACH_DEVICE = ("gpu", "auto", "xpu", "cpu")


def read(config: TrlConfig, accelerate: files.PathLike | None) -> tuple[Layout, str]:
    """Return a job's layout and engine. `accelerate` replaces the config's Accelerate file."""
    not_checked = config.inspection.not_checked
    deepspeed = None
    if path := accelerate or _accelerate_file(config):
        require_utf_8(Path(path), "Accelerate")
        count = config.get("num_processes")
        launch = accelerate_config.read(path, {"num_processes": count} if count else None)
        layout = launch.layout
        engine = launch.engine
        deepspeed = launch.deepspeed
        if launch.deepspeed_file:
            require_utf_8(launch.deepspeed_file, "Accelerate", is_json=True)
        if str(launch.entries.get("mixed_precision") or "no") != "no":
            not_checked("mixed precision: the tiny model trains in fp32")
    else:
        layout = Layout(dp=_ranks(config))
        engine = "ddp"
    if config.get("fsdp"):
        engine = f"fsdp{_fsdp_version(config)}"
    elif config.get("use_fsdp"):
        engine = f"fsdp{config.get('fsdp_version') or 1}"
    if own := config.get("deepspeed") or config.get("deepspeed_config_file"):
        deepspeed = _inline_or_file(config, own, "DeepSpeed config")
        engine = f"zero{accelerate_config.zero_stage(deepspeed, 2)}"
    elif config.get("use_deepspeed") or (engine.startswith("zero") and not deepspeed):
        engine = f"zero{config.get('zero_stage', engine[4:] if 'zero' in engine else 2)}"
    if not path and (layout.world_size, engine) == (1, "ddp"):
        not_checked("more than one rank, since no Accelerate config was given")
    if config.get("parallelism_config"):
        raise CannotCheck(
            f"{config.path} has a parallelism_config. Preflight reads that from --accelerate."
        )
    for theirs, (ours, default) in _SAME_IN_DEEPSPEED.items():
        fixed = (deepspeed or {}).get(theirs)
        value = config.get(ours, default)
        if fixed not in (None, "auto", value) and not config.get("auto_find_batch_size"):
            config.inspection.stop(
                f"two values of {ours}",
                f"The DeepSpeed config has {theirs}={fixed!r:.20}, and the TRL config has "
                f"{ours}={value}. transformers refuses to train unless they agree.",
            )
    return layout, engine


def _ranks(config: TrlConfig) -> int:
    if config.get("num_processes"):  # That counts the processes of all machines.
        return int(config["num_processes"])
    # torchrun takes a range of nodes, as MIN:MAX. TRL starts a process for each of a node's GPUs.
    nodes = str(config.get("nnodes") or config.get("num_machines") or 1).rpartition(":")[2]
    each = str(config.get("nproc_per_node", "gpu" if nodes != "1" else 1)).lower()
    if each in _ONE_FOR_EACH_DEVICE:
        each = str(torch.cuda.device_count() or 2)
        config.inspection.not_checked(f"how many GPUs each node has: {each} were assumed")
    where = f"In the TRL config {config.path}:"
    return whole_number(f"{where} nnodes", nodes) * whole_number(f"{where} nproc_per_node", each)


def _fsdp_version(config: TrlConfig) -> int:
    settings = _inline_or_file(config, config.get("fsdp_config") or {}, "FSDP config")
    default = 2 if at_least("transformers", "5.0.0") else 1
    version = str(settings.get("version", settings.get("fsdp_version", default)))
    if version not in ("1", "2"):
        raise CannotCheck(f"The version in fsdp_config must be 1 or 2, not {version!r:.40}.")
    return int(version)


def _inline_or_file(config: TrlConfig, given: Any, what: str) -> dict[str, Any]:
    if isinstance(given, dict):
        return given
    path = config.find(given)
    require_utf_8(path, "transformers", is_json=True)
    return files.read_json(path, what)


def _accelerate_file(config: TrlConfig) -> Path | None:
    """Return the Accelerate file that the config names: a path, or one that TRL ships."""
    if not (name := config.get("accelerate_config") or config.get("config_file")):
        return None
    shipped = trl_folder() / f"accelerate_configs/{name}.yaml"
    path = config.find(name)
    return shipped if shipped.is_file() and not path.is_file() else path


def of_trainer(trainer: Any, accelerate: files.PathLike | None) -> tuple[Layout, str]:
    if accelerate:
        launch = accelerate_config.read(accelerate)
        return launch.layout, launch.engine
    state = trainer.accelerator.state
    engine = "ddp"
    if trainer.is_deepspeed_enabled:
        engine = f"zero{state.deepspeed_plugin.zero_stage}"
    elif trainer.is_fsdp_enabled:
        engine = f"fsdp{getattr(state.fsdp_plugin, 'fsdp_version', 1)}"
    return layout_of(trainer), engine
