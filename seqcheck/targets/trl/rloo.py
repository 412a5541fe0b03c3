"""TRL's RLOOTrainer, from scripted completions to each token's weight."""

from dataclasses import dataclass
from typing import Any

from seqcheck.core.observation import Array
from seqcheck.core.options import option
from seqcheck.reference.rollouts import group_advantages
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trl import trl_releases
from seqcheck.targets.trl.policy_gradient import PolicyGradient, PolicyOptions


@dataclass(frozen=True, kw_only=True)
class RlooOptions(PolicyOptions):
    normalize_advantages: bool = option(False, True)


class Rloo(PolicyGradient):
    name = "RLOO"
    options = RlooOptions

    def __init__(self, job: Job, trainer: Any = None) -> None:
        trl_releases.GRPO_AND_RLOO.require("trl.rloo")
        super().__init__(job, trainer, {})

    def advantages(self, options: RlooOptions, rewards: list[float], groups: list[int]) -> Array:
        found = group_advantages(rewards, groups, baseline="leave_one_out", scale="none")
        whole = [0] * len(found)
        return group_advantages(found.tolist(), whole) if options.normalize_advantages else found

    def divisor(self, options: RlooOptions) -> str:
        return "completion"


TARGET = BuiltIn(
    name="trl.rloo",
    summary="RLOOTrainer: sampled tokens, and leave-one-out advantages",
    load=Rloo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
)
