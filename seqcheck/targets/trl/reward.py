"""TRL's RewardTrainer."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from seqcheck.core.case import Case
from seqcheck.core.fields import split_side
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import EXTRA_KEY, like, max_length, option, pad_to_multiple_of
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trainer.options import LoopOptions, trainer_spec
from seqcheck.targets.trainer.recipe import run_trainer
from seqcheck.targets.trl import trl_releases
from seqcheck.targets.trl.preferences import (
    OF_PAIRED_ROWS,
)
from seqcheck.targets.trl.trl_releases import DEFAULT_MAX_LENGTH
from seqcheck.tiny.models import CLASSIFIER
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS


@dataclass(frozen=True, kw_only=True)
class RewardOptions(LoopOptions):
    format: str = option("text", "conversational")
    max_length: int | None = like(max_length(DEFAULT_MAX_LENGTH))
    pad_to_multiple_of: int | None = like(pad_to_multiple_of())
    implicit_prompt: bool = option(False, True)
    add_bos_token: bool = option(False, True)
    extra_key: bool = like(EXTRA_KEY, crossed_with=("format",))
    center_rewards_coefficient: float | None = option(None, 0.5)


def run_with_sides_first(record: Record, **job: Any) -> None:
    """Run the trainer, and record an old release's `input_ids_chosen` as `chosen_input_ids`."""
    add = record.add_collated

    def add_renamed(batch: dict[str, Any]) -> None:
        add({"".join(split_side(key)): field for key, field in batch.items()})

    with patch.object(record, "add_collated", add_renamed):
        run_trainer(record, **job)


class Reward(TrainerDriver):
    def __init__(self, job: Job) -> None:
        super().__init__("trl", "RewardTrainer", "RewardConfig")
        self.rewritten = trl_releases.REWARD_REWRITTEN.holds
        self.spec = trainer_spec(
            job,
            self.config,
            RewardOptions,
            {
                "max_length": max_length(DEFAULT_MAX_LENGTH, optional=self.rewritten),
                "pad_to_multiple_of": self.pad_multiple(job),
                "implicit_prompt": self.rewritten,
            },
            streams=self.rewritten,
            knows_loss=False,
            inputs=Inputs(kinds=("preference",), adds_eos=True),
            own_stand_ins=trl_releases.triton_stand_ins(),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = RewardOptions.of(self.spec.values(case))
        policy = Policy(
            max_length=options.max_length,
            overflow="drop",
            loss="batch_mean",
            pad_to_multiple_of=options.pad_to_multiple_of,
        )
        chat = options.format == "conversational"
        encoding = Encoding(eos_token_id=EOS, adds_eos=True, bos=options.add_bos_token, chat=chat)

        def rows(source: Source) -> list[Row]:
            made = text_rows(source, split=True, terminated=not self.rewritten)
            if options.implicit_prompt or not self.rewritten:
                return [
                    {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
                    for row in made
                ]
            return made

        seen = Observation(policy=policy, encoding=encoding)
        # Where each side has its own forward pass, pairs are whole only as collated.
        return self.planned(
            case,
            seen,
            options,
            rows,
            {},
            head=CLASSIFIER,
            recipe=run_trainer if self.rewritten else run_with_sides_first,
            extent="train" if self.rewritten else "collate",
        )


TARGET = BuiltIn(
    name="trl.reward",
    summary="RewardTrainer: pairs, and the filter on their length",
    load=Reward,
    libraries=TRL_LIBRARIES,
    refusals=OF_PAIRED_ROWS,
)
