"""TRL's RewardTrainer."""

from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

from seqcheck.core.case import Case
from seqcheck.core.fields import split_side
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import EXTRA_KEY, like, max_length, option, pad_to_multiple_of
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trainer.recipe import run_trainer
from seqcheck.targets.trl.preferences import OF_PAIRED_ROWS, PreferenceOptions
from seqcheck.targets.trl.trl_releases import (
    DEFAULT_MAX_LENGTH,
    REWARD_REWRITTEN,
    TRL_LIBRARIES,
    triton_stand_ins,
)
from seqcheck.tiny.models import CLASSIFIER
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source


@dataclass(frozen=True, kw_only=True)
class RewardOptions(PreferenceOptions):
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
        super().__init__(job, "trl", "RewardTrainer", "RewardConfig")
        rewritten = REWARD_REWRITTEN.holds
        self.spec = self.trainer_spec(
            RewardOptions,
            {
                "max_length": max_length(DEFAULT_MAX_LENGTH, optional=rewritten),
                "implicit_prompt": rewritten,
            },
            Inputs(kinds=("preference",), adds_eos=True),
            triton_stand_ins(),
            streams=rewritten,
            knows_loss=False,
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = RewardOptions.of(self.spec.values(case))
        is_old = not REWARD_REWRITTEN.holds

        def rows(source: Source) -> list[Row]:
            made = text_rows(source, split=True, terminated=is_old)
            if options.implicit_prompt or is_old:
                return [
                    {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
                    for row in made
                ]
            return made

        return self.planned(
            case,
            options.observation(options.add_bos_token, overflow="drop"),
            options,
            rows,
            {},
            head=CLASSIFIER,
            recipe=run_with_sides_first if is_old else run_trainer,
            # Where each side has its own forward pass, pairs are whole only as collated.
            extent="collate" if is_old else "train",
        )


TARGET = BuiltIn(
    name="trl.reward",
    summary="RewardTrainer: pairs, and the filter on their length",
    load=Reward,
    libraries=TRL_LIBRARIES,
    refusals=OF_PAIRED_ROWS,
)
