"""Sets ranks up as `accelerate launch` would: DDP, ZeRO, FSDP, Ulysses, CP or TP.

A driver gives its recipe `launch=engine.launch()`. The recipe calls `launch_rank(**launch)` first
and records its accelerator, which the driver's `finish` gives to `confirm`.
"""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from seqcheck.core.accelerate_config import zero_stage
from seqcheck.core.errors import BadSetting, SetupFailed, Unsupported
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Sharding
from seqcheck.core.options import Option, pad_to_multiple_of
from seqcheck.core.spec import Observes, RunsIn, TargetSpec
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.stand_ins.cpu_patches import claim_gpus
from seqcheck.targets.driver import Job, at_least, versions
from seqcheck.targets.trainer.zero import users_config

NAMES = ("ddp", "fsdp1", "fsdp2", "zero0", "zero1", "zero2", "zero3")
ULYSSES_ATTENTION = "PARALLELISM_CONFIG_SP_ATTN_IMPLEMENTATION"
"""Ulysses wraps one attention function, which must be the one that the model calls."""
_NOT_FOR_A_TINY_MODEL = (
    "ACCELERATE_GRADIENT_", "ACCELERATE_DYNAMO_", "ACCELERATE_CONFIG_DS_FIELDS",
    "ACCELERATE_DEEPSPEED_OFFLOAD_", "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "ACCELERATE_DEEPSPEED_ZERO3_INIT", "FSDP_TRANSFORMER_CLS_TO_WRAP", "FSDP_OFFLOAD_PARAMS",
    "FSDP_CPU_RAM_EFFICIENT_LOADING", "FSDP_ACTIVATION_CHECKPOINTING", "PARALLELISM_CONFIG_SP_SEQ_",
)  # fmt: skip
"""What an Accelerate config may set, but that the search varies, that would change the gradient
that is compared, or that is about the user's own model."""


def require(what: str, library: str, release: str) -> None:
    if not at_least(library, release):
        found = versions(library)[library]
        raise Unsupported(f"{what} needs {library} {release}, and this is {found}.")


def launch_rank(variables: dict[str, str], needs_mesh_on_cpu: bool = False) -> None:
    """Set what `accelerate launch` would. What a real launch has set is left as it is."""
    for name, value in variables.items():
        os.environ.setdefault(name, value)
    if needs_mesh_on_cpu:
        claim_gpus()


@dataclass(frozen=True)
class Engine:
    name: str
    layout: Layout
    configured: bool = False
    """It has a `ParallelismConfig` even where the layout needs none."""

    @classmethod
    def of(cls, job: Job) -> "Engine":
        """The engine that was asked for, or the one that the layout is documented with."""
        layout, name = job.layout, str(job.settings.get("engine") or _usual(job.layout))
        if (own := users_config(job.settings)) is not None:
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
        return cls(name, layout)

    @property
    def is_deepspeed(self) -> bool:
        return self.name.startswith("zero")

    @property
    def has_mesh(self) -> bool:
        asked = self.configured and not self.is_deepspeed
        return asked or self.name == "fsdp2" or self.layout.tp > 1

    @property
    def needs_gpu_ranks(self) -> bool:
        """Accelerate sets these up only for ranks that it takes for GPUs."""
        return self.has_mesh or self.name == "fsdp1"

    @property
    def claims_gpus(self) -> bool:
        return device.rehearsing() or (self.needs_gpu_ranks and device.on_cpu())

    @property
    def is_distributed(self) -> bool:
        return self.layout.world_size > 1 or self.name != "ddp" or self.configured

    @property
    def sharding(self) -> Sharding | None:
        if self.layout.world_size == self.layout.dp:
            return None
        cut: Any = "zigzag" if self.layout.cp > 1 else "contiguous"
        return Sharding(cut=cut, own_batches=self.layout.sp > 1)

    def added_to(
        self, spec: TargetSpec, default: str | None = None, *, is_settable: bool = True
    ) -> TargetSpec:
        """The spec, with what this engine needs. It imports that now, before ranks are forked."""
        layout, described = self.layout, spec.stand_ins
        option = Option("engine", (default or _usual(layout),), open=is_settable, at_load=True)
        spec = replace(spec, options=(*spec.options, option), uses_device=True)
        if not self.is_distributed:
            return spec
        if layout.sp > 1:
            require("Ulysses", "accelerate", "1.12.0")
            described += cpu_patches.for_ulysses()
            described += (cpu_patches.SDPA_FOR_FLASH,) if _lacks_flash() else ()
        elif self.is_deepspeed:
            described += cpu_patches.for_deepspeed()
        if self.is_deepspeed:
            with suppress(ImportError):
                # Each new engine would import this, and torch's compiler with it: seconds a case.
                import_module("deepspeed.runtime.zero.muon.muon_optimizer")
        if self.has_mesh:
            require("A device mesh", "accelerate", "1.10.0")
        if self.needs_gpu_ranks:
            for module in ("torch.distributed.fsdp", "torch.distributed.tensor", "torch._dynamo"):
                import_module(module)
        described += (cpu_patches.MESH,) if self.claims_gpus else ()
        if layout.cp > 1:
            described += cpu_patches.for_ring_attention()
        return replace(
            spec,
            observes=spec.observes | Observes.RANKS if self.sharding else spec.observes,
            process=RunsIn.RANKS,
            versions=spec.versions | (versions("deepspeed") if self.is_deepspeed else {}),
            stand_ins=described,
        )

    def launch(self) -> dict[str, Any]:
        """The arguments of `launch_rank`. Call it on the rank: it also unsets whatever a real
        `accelerate launch` has set there that does not suit a tiny model."""
        for name in [name for name in os.environ if name.startswith(_NOT_FOR_A_TINY_MODEL)]:
            del os.environ[name]
        if _lacks_flash():
            del os.environ[ULYSSES_ATTENTION]
        return {
            "variables": {name: str(value) for name, value in self.variables().items()},
            "needs_mesh_on_cpu": self.claims_gpus,
        }

    def variables(self) -> dict[str, object]:
        layout = self.layout
        variables: dict[str, object] = {}
        if self.is_deepspeed:
            variables["ACCELERATE_USE_DEEPSPEED"] = "true"
            variables["ACCELERATE_DEEPSPEED_ZERO_STAGE"] = self.name[-1]
        elif self.name.startswith("fsdp"):
            variables |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": self.name[-1]}
            variables["FSDP_AUTO_WRAP_POLICY"] = "TRANSFORMER_BASED_WRAP"
            variables["FSDP_USE_ORIG_PARAMS"] = "true"  # What `accelerate launch` defaults to.
        elif not self.has_mesh and not device.as_on_gpu():
            variables["ACCELERATE_USE_CPU"] = "true"
        if self.sharding or self.configured:
            # Beside TP, a Trainer's DP ranks are those that transformers shards the model over.
            data = "DP_REPLICATE" if self.name == "ddp" and self.configured else "DP_SHARD"
            sizes = {data: layout.dp, "TP": layout.tp, "CP": layout.cp, "SP": layout.sp}
            variables |= {f"PARALLELISM_CONFIG_{axis}_SIZE": n for axis, n in sizes.items()}
            variables["ACCELERATE_USE_PARALLELISM_CONFIG"] = "true"
        if layout.sp > 1:
            variables["PARALLELISM_CONFIG_SP_BACKEND"] = "deepspeed"
            variables["PARALLELISM_CONFIG_SP_SEQ_LENGTH_IS_VARIABLE"] = "true"
            variables[ULYSSES_ATTENTION] = "sdpa"
        return variables

    def confirm(self, accelerator: Any) -> None:
        """Ranks that each work alone would pass every rule, so make sure that they do not."""
        kind, config = (
            accelerator.distributed_type.name,
            getattr(accelerator, "parallelism_config", None),
        )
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


def cut_multiple(layout: Layout) -> int:
    """CP and SP are documented to need a sequence length that this divides."""
    return 2 * layout.cp if layout.cp > 1 else layout.sp


def pad_multiple_for(layout: Layout) -> Option:
    step = cut_multiple(layout)
    if layout.cp > 1 and device.as_on_gpu():
        # In fp32, the GPU's kernel pads its log-sum-exp to 32 queries, and torch's ring does not
        # trim it. So each of the 2 * cp chunks must be a multiple of 32.
        step *= 32
    return pad_to_multiple_of(step if step > 1 else None, step=step)


def _usual(layout: Layout) -> str:
    return "zero3" if layout.sp > 1 else "fsdp2" if layout.cp > 1 else "ddp"


def _lacks_flash() -> bool:
    return not device.as_on_gpu() and os.environ.get(ULYSSES_ATTENTION, "sdpa") != "sdpa"
