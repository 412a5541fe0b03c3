"""TRL's KTOTrainer, on unpaired preferences."""

from dataclasses import dataclass

from seqcheck.core.case import Case
from seqcheck.core.observation import Observation, Recipe
from seqcheck.core.options import EXTRA_KEY, Option, like, max_length, option, pad_to_multiple_of
from seqcheck.core.spec import Inputs, Refusal
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trl.preferences import (
    OF_PAIRED_ROWS,
    OF_PRECOMPUTING,
    PRECOMPUTES,
    PreferenceOptions,
    can_precompute,
    preference_stand_ins,
)
from seqcheck.targets.trl.trl_releases import (
    DEFAULT_MAX_LENGTH,
    DROPS_UNSUPERVISED,
    KTO_EXPERIMENTAL,
    KTO_REWRITTEN,
    TRL_LIBRARIES,
)
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source


@dataclass(frozen=True, kw_only=True)
class KtoOptions(PreferenceOptions):
    format: str = option("text", "conversational")
    paired: bool = option(
        False, False, False, True, crossed_with=("format", "streaming", "extra_key")
    )
    """Rows of `chosen` and `rejected`, which the trainer takes apart. Only a crash is judged."""
    extra_key: bool = like(EXTRA_KEY, neutral=False, crossed_with=("format", "paired"))
    max_length: int = like(max_length(DEFAULT_MAX_LENGTH, optional=False))
    pad_to_multiple_of: int | None = like(pad_to_multiple_of())
    add_bos_token: bool = option(False, True)
    loss_type: str = option("kto")
    precompute_ref_log_probs: bool = option(False, False, True)
    precompute_ref_batch_size: int | None = option(None, 3, size=True, needs=PRECOMPUTES)

    @property
    def shuffles(self) -> bool:
        """KTO's KL term needs the rows in order, so no release is expected to shuffle them."""
        return False


class Kto(TrainerDriver):
    def __init__(self, job: Job) -> None:
        module = "trl.experimental.kto" if KTO_EXPERIMENTAL.holds else "trl"
        super().__init__(job, module, "KTOTrainer", "KTOConfig")
        rewritten = KTO_REWRITTEN.holds
        self.spec = self.trainer_spec(
            KtoOptions,
            {
                # Older releases reserve room for BOS and EOS, and half the limit for the prompt.
                "max_length": rewritten or (DEFAULT_MAX_LENGTH, 6, 8, 12),
                "add_bos_token": rewritten,
                # The KL term pairs each prompt with another row's completion, so it needs two rows.
                "per_device_train_batch_size": Option("", (2, 3, 4, 8)),
                "loss_type": self.choices_of("loss_type") or False,
                "precompute_ref_batch_size": "precompute_ref_batch_size" in self.config,
            },
            Inputs(kinds=("unpaired",), adds_eos=True),
            preference_stand_ins(job),
            streams=rewritten,
            knows_loss=False,
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = KtoOptions.of(self.spec.values(case))
        seen = options.observation(
            options.add_bos_token or not KTO_REWRITTEN.holds,
            truncation_mode="keep_start" if KTO_REWRITTEN.holds else "any",
            drops_unsupervised=DROPS_UNSUPERVISED.holds,
        )
        if options.paired:  # Each prompt and completion is then trained twice, so none is traced.
            seen.judges = "crashes"

        def rows(source: Source) -> list[Row]:
            made = text_rows(source, split=True)
            if not options.paired:
                return made
            return [
                {
                    "prompt": row["prompt"],
                    "chosen": row["completion"],
                    "rejected": other["completion"],
                }
                for row, other in zip(made, made[::-1], strict=True)
            ]

        config = {"max_prompt_length": options.max_length // 2}
        if not can_precompute(case, options):
            config["precompute_ref_log_probs"] = False
        # The forward pass on the KL rows is told from the real one only by having no gradient.
        return self.planned(
            case, seen, options, rows, config, ref_model=True, watches_model=not options.do_eval
        )


TARGET = BuiltIn(
    name="trl.kto",
    summary="KTOTrainer: unpaired rows, their labels and truncation",
    load=Kto,
    libraries=TRL_LIBRARIES,
    refusals=(
        *OF_PAIRED_ROWS,
        *OF_PRECOMPUTING,
        Refusal(
            "requires `train_sampling_strategy='sequential'`",
            {
                "loss_type": ("kto",),
                "train_sampling_strategy": ("random", "group_by_length", "batch_rebalance"),
            },
        ),
    ),
)
