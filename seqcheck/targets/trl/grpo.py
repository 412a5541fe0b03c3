"""TRL's GRPOTrainer, from scripted completions to each token's weight."""

from dataclasses import dataclass
from typing import Any, Literal

from seqcheck.core.observation import Array
from seqcheck.core.options import option
from seqcheck.reference.rollouts import group_advantages
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trl import trl_releases
from seqcheck.targets.trl.policy_gradient import PolicyGradient, PolicyOptions

DIVISORS = {
    "dapo": "token",
    "grpo": "sequence",
    "bnpo": "micro_batch",
    "dr_grpo": "constant",
    "cispo": "token",
    "sapo": "sequence",
    "luspo": "completion",
    "vespo": "token",
}
"""What each `loss_type` is documented to divide by."""


@dataclass(frozen=True, kw_only=True)
class GrpoOptions(PolicyOptions):
    loss_type: str = option(*DIVISORS)
    scale_rewards: Literal["group", "batch", "none"] = option("group", "batch", "none")
    importance_sampling_level: str = option("token", "sequence")


class Grpo(PolicyGradient):
    name = "GRPO"
    options = GrpoOptions

    def __init__(self, job: Job, trainer: Any = None) -> None:
        from trl import GRPOConfig

        trl_releases.GRPO_AND_RLOO.require("trl.grpo")
        documented = GRPOConfig.__dataclass_fields__["loss_type"].metadata["help"]
        losses = [
            name for name in DIVISORS if f"'{name}'" in documented or f"`{name}`" in documented
        ]
        super().__init__(job, trainer, {"loss_type": (losses[0], *losses)})

    def advantages(self, options: GrpoOptions, rewards: list[float], groups: list[int]) -> Array:
        return group_advantages(rewards, groups, scale=options.scale_rewards)

    def divisor(self, options: GrpoOptions) -> str:
        return DIVISORS[options.loss_type]


TARGET = BuiltIn(
    name="trl.grpo",
    summary="GRPOTrainer: sampled tokens, tool output, advantages and each loss's divisor",
    load=Grpo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
)
