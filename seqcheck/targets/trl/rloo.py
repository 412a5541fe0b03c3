"""TRL's RLOOTrainer, from scripted completions to each token's weight."""

from dataclasses import dataclass

from seqcheck.core.observation import Array
from seqcheck.core.options import option
from seqcheck.reference.rollouts import group_advantages
from seqcheck.targets.driver import BuiltIn
from seqcheck.targets.trl.policy_gradient import PolicyGradient, PolicyOptions
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES


@dataclass(frozen=True, kw_only=True)
class RlooOptions(PolicyOptions):
    normalize_advantages: bool = option(False, True)

    def advantages(self, rewards: list[float], groups: list[int]) -> Array:
        found = group_advantages(rewards, groups, baseline="leave_one_out", scale="none")
        whole = [0] * len(found)
        return group_advantages(found.tolist(), whole) if self.normalize_advantages else found

    def divisor(self) -> str:
        return "completion"


class Rloo(PolicyGradient):
    name = "RLOO"
    options = RlooOptions


TARGET = BuiltIn(
    name="trl.rloo",
    summary="RLOOTrainer: sampled tokens, and leave-one-out advantages",
    load=Rloo,
    libraries=TRL_LIBRARIES,
    runs_deepspeed=True,
    axes=("dp",),
)
