"""TRL's GRPOTrainer, from scripted completions to each token's weight."""

from dataclasses import dataclass
from typing import Literal

from seqcheck.core.observation import Array
from seqcheck.core.options import option
from seqcheck.reference.rollouts import group_advantages
from seqcheck.targets.driver import BuiltIn
from seqcheck.targets.trainer.options import Changes
from seqcheck.targets.trl.policy_gradient import NO_TOOLS, PolicyGradient, PolicyOptions
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES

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

    def advantages(self, rewards: list[float], groups: list[int]) -> Array:
        return group_advantages(rewards, groups, scale=self.scale_rewards)

    def divisor(self) -> str:
        return DIVISORS[self.loss_type]


class Grpo(PolicyGradient):
    name = "GRPO"
    options = GrpoOptions

    def own_changes(self) -> Changes:
        documented = self.config["loss_type"].metadata["help"]
        losses = [n for n in DIVISORS if f"'{n}'" in documented or f"`{n}`" in documented]
        return {"loss_type": (losses[0], *losses)}


TARGET = BuiltIn(
    name="trl.grpo",
    summary="GRPOTrainer: sampled tokens, tool output, advantages and each loss's divisor",
    load=Grpo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
    refusals=(NO_TOOLS,),
)
