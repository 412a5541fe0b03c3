"""Makes torch's and DeepSpeed's launchers start fewer ranks, all on this machine.

`accelerate launch` and the trainers' own launchers go through one of the two.
"""

from __future__ import annotations

from typing import Any

from ...observer.imports import after_import
from ..gpu.patching import wrapping
from . import Note

_LOOPBACK = "127.0.0.1"


def start_at_most(ranks: int, note: Note) -> None:
    def kept_of(asked: int) -> int:
        kept = min(asked, ranks)
        if kept < asked:
            note(f"{kept} of {asked} ranks")
        return kept

    def scale_torchrun(api: Any) -> None:
        @wrapping(api, "launch_agent")
        def launch(real: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
            config.nproc_per_node = kept_of(config.nproc_per_node * config.max_nodes)
            config.min_nodes = config.max_nodes = 1
            config.max_restarts = 0
            config.rdzv_backend = "c10d"
            config.rdzv_endpoint = f"{_LOOPBACK}:0"
            config.rdzv_configs = {}
            config.local_addr = _LOOPBACK
            return real(config, *args, **kwargs)

    def scale_deepspeed(runner: Any) -> None:
        @wrapping(runner, "fetch_hostfile")
        def ignore_hosts(_real: Any, path: str) -> None:
            return None

        @wrapping(runner, "parse_inclusion_exclusion")
        def ignore_slots(_real: Any, pool: dict[str, int], *_: Any) -> Any:
            return {host: list(range(count)) for host, count in pool.items()}

        @wrapping(runner, "encode_world_info")
        def encode(real: Any, slots: dict[str, list[int]]) -> Any:
            return real({host: own[: kept_of(len(own))] for host, own in slots.items()})

    def free_batch_size(module: Any) -> None:
        @wrapping(module.DeepSpeedConfig, "_configure_train_batch_size")
        def derive(real: Any, config: Any) -> None:
            """A step's batch size may be written out for all the ranks of the full job."""
            if config.train_micro_batch_size_per_gpu and config.gradient_accumulation_steps:
                config.train_batch_size = None
            real(config)

    after_import("deepspeed.runtime.config", free_batch_size)
    after_import("torch.distributed.launcher.api", scale_torchrun)
    after_import("deepspeed.launcher.runner", scale_deepspeed)
