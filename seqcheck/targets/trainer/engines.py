"""Sets ranks up as `accelerate launch` would: DDP, ZeRO, FSDP, Ulysses, CP or TP.

A driver gives its recipe `launch=engine.launch()`. The recipe calls `launch_rank(launch)` first
and records its accelerator, which the driver's `finish` gives to `Engine.confirm`. The functions
above `Engine` are plain, since `seqcheck script` pastes them.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from seqcheck.core import files
from seqcheck.core.accelerate_config import zero_stage
from seqcheck.core.errors import BadSetting, SetupFailed, Unsupported
from seqcheck.core.layout import Layout, width_multiple
from seqcheck.core.observation import Sharding
from seqcheck.core.options import Option, pad_to_multiple_of
from seqcheck.core.spec import Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import device
from seqcheck.targets.driver import Job, versions
from seqcheck.targets.trainer import releases, zero
from seqcheck.tiny.models import save_on_this_rank

NAMES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
ULYSSES_ATTENTION = "PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION"
"""Ulysses wraps one attention function, which must be the one that the model calls."""
_NOT_FOR_A_TINY_MODEL = (
    "ACCELERATE_GRADIENT_", "ACCELERATE_DYNAMO_", "ACCELERATE_CONFIG_DS_FIELDS",
    "ACCELERATE_DEEPSPEED_OFFLOAD_", "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT", "FSDP_TRANSFORMER_CLS_TO_WRAP", "FSDP_OFFLOAD_PARAMS",
    "FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_ACTIVATION_CHECKPOINTING", "PARALLELISM_CONFIG_SP_SEQ_",
)  # fmt: skip
"""Prefixes of the variables to unset after a real launch. Each is varied by the search, would
change the gradient that is compared, or is about the user's own model."""


def launch_rank(variables: dict[str, str]) -> None:
    """Set the variables that `accelerate launch` would, except any that a real launch has set."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)


def split_over_tp(model: Any, folder: str, size: int) -> Any:
    """Return this rank's shard of the model, which is split over `size` ranks."""
    import accelerate
    import transformers

    others = int(os.environ["WORLD_SIZE"]) // size
    if can_shard_beside_tp():
        sizes = transformers.distributed.DistributedConfig(tp_size=size, fsdp_size=others)
        return reloaded(model, folder, distributed_config=sizes)
    if others == 1:
        return reloaded(model, folder, tp_plan="auto", tp_size=size)
    mesh = accelerate.ParallelismConfig().build_device_mesh(accelerate.PartialState().device.type)
    return reloaded(model, folder, tp_plan="auto", device_mesh=mesh)


def reloaded(model: Any, folder: str, **how: Any) -> Any:
    """Save the model and load it again, since transformers splits a model only as it loads one."""
    save_on_this_rank(model, folder)
    attention = model.config._attn_implementation
    return type(model).from_pretrained(folder, attn_implementation=attention, **how)


def can_shard_beside_tp() -> bool:
    """Return whether transformers can itself shard a model over the DP ranks beside TP."""
    import transformers

    config = getattr(getattr(transformers, "distributed", None), "DistributedConfig", None)
    return hasattr(config, "fsdp_size")


@dataclass(frozen=True)
class Engine:
    name: str
    layout: Layout
    configured: bool = False
    """The job has a `ParallelismConfig` even where the layout needs none."""
    users_config: dict[str, Any] | None = None
    """The DeepSpeed config that the `deepspeed_config` setting names."""

    @classmethod
    def of(cls, job: Job) -> "Engine":
        """Return the engine that was asked for, or the one that the layout is documented with."""
        layout = job.layout
        name = str(job.settings.get("engine") or _usual(layout))
        own = None
        if (path := job.settings.get("deepspeed_config")) is not None:
            own = files.read_json(str(path), "DeepSpeed config")
            stage = f"zero{zero_stage(own, int(name[-1]) if name in NAMES[3:] else 2)}"
            if job.settings.get("engine", stage) != stage:
                raise BadSetting(f"Cannot set engine={name}: the DeepSpeed config is for {stage}.")
            name = stage
        if name not in NAMES:
            raise BadSetting(f"Cannot set engine={name}. Use {' or '.join(NAMES)}.")
        if layout.cp > 1 and layout.sp > 1:
            raise Unsupported("Accelerate takes CP or Ulysses, and not both.")
        if (layout.sp > 1 and name[:4] != "zero") or (layout.cp > 1 and name != "fsdp2"):
            raise Unsupported("Ulysses needs a ZeRO engine, and CP needs FSDP2.")
        if layout.tp > 1 and name not in ("ddp", "fsdp2"):
            raise Unsupported("Accelerate's TP does not go with DeepSpeed or FSDP1.")
        return cls(name, layout, users_config=own)

    @property
    def is_deepspeed(self) -> bool:
        return self.name.startswith("zero")

    @property
    def has_mesh(self) -> bool:
        asked = self.configured and not self.is_deepspeed
        return asked or self.name == "fsdp2" or self.layout.tp > 1

    @property
    def is_distributed(self) -> bool:
        return self.layout.world_size > 1 or self.name != "ddp" or self.configured

    @property
    def sharding(self) -> Sharding | None:
        if self.layout.world_size == self.layout.dp:
            return None
        return Sharding(
            cut="zigzag" if self.layout.cp > 1 else "contiguous", own_batches=self.layout.sp > 1
        )

    def added_to(self, spec: TargetSpec) -> TargetSpec:
        """Return the spec with the `engine` option, and with this engine's stand-ins and versions.

        The engine's modules are imported here, once, before the ranks are forked.
        """
        layout = self.layout
        described = spec.stand_ins
        default = _usual(layout)
        if self.users_config is not None:
            described += zero.stand_ins_for(self.users_config)
            default = self.name
        option = Option("engine", (default,), open=True, at_load=True)
        spec = replace(spec, options=(*spec.options, option), uses_device=True)
        if not self.is_distributed:
            return spec
        if layout.sp > 1:
            releases.HAS_ULYSSES.require("Ulysses")
            import_module("deepspeed.runtime.sequence_parallel.ulysses_sp")
        if self.is_deepspeed:
            import_module("deepspeed")
            with suppress(ImportError):
                # Each new engine would import this, and torch's compiler with it: seconds a case.
                import_module("deepspeed.runtime.zero.muon.muon_optimizer")
        if self.has_mesh:
            releases.HAS_PARALLELISM_CONFIG.require("A device mesh")
        if self.has_mesh or self.name == "fsdp1":
            for module in ("torch.distributed.fsdp", "torch.distributed.tensor", "torch._dynamo"):
                import_module(module)
        return replace(
            spec,
            observes=spec.observes | Observes.RANKS if self.sharding else spec.observes,
            process=RunsIn.RANKS,
            versions=spec.versions | (versions("deepspeed") if self.is_deepspeed else {}),
            stand_ins=described,
        )

    def launch(self) -> dict[str, str]:
        """Return the argument of `launch_rank`. Call this on the rank, since it also unsets the
        variables of a real `accelerate launch` that do not suit a tiny model."""
        for name in list(os.environ):
            if name.startswith(_NOT_FOR_A_TINY_MODEL):
                del os.environ[name]
        layout = self.layout
        variables = {}
        if self.is_deepspeed:
            variables = {
                "ACCELERATE_USE_DEEPSPEED": "true",
                "ACCELERATE_DEEPSPEED_ZERO_STAGE": self.name[-1],
            }
        elif self.name.startswith("fsdp"):
            variables = {
                "ACCELERATE_USE_FSDP": "true",
                "FSDP_VERSION": self.name[-1],
                "FSDP_AUTO_WRAP_POLICY": "TRANSFORMER_BASED_WRAP",
                "FSDP_USE_ORIG_PARAMS": "true",  # What `accelerate launch` defaults to.
            }
        elif not device.sees_gpu():
            variables["ACCELERATE_USE_CPU"] = "true"
        if self.sharding or self.configured:
            # Beside TP, a Trainer's DP ranks are those that transformers shards the model over.
            data = "DP_REPLICATE" if self.name == "ddp" and self.configured else "DP_SHARD"
            sizes = {data: layout.dp, "TP": layout.tp, "CP": layout.cp, "SP": layout.sp}
            variables |= {f"PARALLELISM_CONFIG_{axis}_SIZE": str(n) for axis, n in sizes.items()}
            variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
        if layout.sp > 1:
            variables |= {
                "PARALLELISM_CONFIG_SP_BACKEND": "deepspeed",
                "PARALLELISM_CONFIG_SP_SEQ_LENGTH_IS_VARIABLE": "true",
                ULYSSES_ATTENTION: "sdpa",
            }
        return variables

    def confirm(self, accelerator: Any) -> None:
        """Raise SetupFailed unless Accelerate came up as this engine, on this layout.

        Ranks that each work alone would pass every rule.
        """
        kind = accelerator.distributed_type.name
        config = getattr(accelerator, "parallelism_config", None)
        sizes = [getattr(config, f"{axis}_size", 1) for axis in ("tp", "cp", "sp")]
        if (
            accelerator.num_processes != self.layout.world_size
            or (kind == "DEEPSPEED", kind == "FSDP") != (self.is_deepspeed, "fsdp" in self.name)
            or sizes != [self.layout.tp, self.layout.cp, self.layout.sp]
        ):
            raise SetupFailed(
                f"Accelerate came up as {kind} on {accelerator.num_processes} ranks, and not as "
                f"{self.name} on {self.layout}."
            )


def pad_multiple_for(layout: Layout) -> Option:
    """Return a `pad_to_multiple_of` option whose every value suits the layout's cut."""
    step = width_multiple(layout)
    if layout.cp > 1 and device.has_gpu_limits():
        # In fp32, the GPU's kernel pads its log-sum-exp to 32 queries, and torch's ring does not
        # trim it. So each of the 2 * cp chunks must be a multiple of 32.
        step *= 32
    return pad_to_multiple_of(step if step > 1 else None, step=step)


def _usual(layout: Layout) -> str:
    return "zero3" if layout.sp > 1 else "fsdp2" if layout.cp > 1 else "ddp"
