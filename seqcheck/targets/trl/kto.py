"""TRL's KTOTrainer, on unpaired preferences."""

import copy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import EXTRA_KEY, Option, like, max_length, option, pad_to_multiple_of
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs, Refusal
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer import TRL_LIBRARIES
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trainer.options import LoopOptions, choices_of, trainer_spec
from seqcheck.targets.trainer.recipe import run_trainer
from seqcheck.targets.trainer.refusals import OF_PAIRED_ROWS, OF_PRECOMPUTING
from seqcheck.targets.trl.trl_releases import DEFAULT_MAX_LENGTH
from seqcheck.trace.rows import Row, text_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS


@dataclass(frozen=True, kw_only=True)
class KtoOptions(LoopOptions):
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
    precompute_ref_batch_size: int | None = option(
        None, 3, size=True, needs={"precompute_ref_log_probs": (True,)}
    )


def train_kto(record: Record, module: str, **job: Any) -> None:
    kto = import_module(module)

    def build(model: Any, tokenizer: Any, data: dict[str, Any], arguments: dict[str, Any]) -> Any:
        return kto.KTOTrainer(
            model=model,
            ref_model=copy.deepcopy(model),
            args=kto.KTOConfig(**arguments),
            processing_class=tokenizer,
            **data,
        )

    run_trainer(record, build, **job)


class Kto(TrainerDriver):
    def __init__(self, job: Job) -> None:
        self.rewritten = at_least("trl", "1.8.0")
        experimental = at_least("trl", "0.27.0") and not self.rewritten
        self.module = "trl.experimental.kto" if experimental else "trl"
        kto = import_module(self.module)
        config, _ = kto.KTOConfig, kto.KTOTrainer  # TRL imports each when it is first named.
        super().__init__(config)
        self.spec = trainer_spec(
            job,
            self.config,
            KtoOptions,
            {
                # Before 1.8.0 it reserves a start and an end token, and half for the prompt.
                "max_length": True if self.rewritten else (DEFAULT_MAX_LENGTH, 6, 8, 12),
                "pad_to_multiple_of": self.pad_multiple(job),
                "add_bos_token": self.rewritten,
                # The KL term pairs each prompt with another row's completion, so it needs two rows.
                "per_device_train_batch_size": Option("", (2, 3, 4, 8)),
                "loss_type": choices_of(self.config, "loss_type"),
                "precompute_ref_batch_size": self.has("precompute_ref_batch_size"),
            },
            streams=self.rewritten,
            knows_loss=False,
            inputs=Inputs(kinds=("unpaired",), adds_eos=True),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = KtoOptions.of(self.spec.values(case))
        policy = Policy(
            max_length=options.max_length,
            # Before 1.8.0 the limit is shared between prompt, completion and special tokens.
            truncation_mode="keep_start" if self.rewritten else "any",
            pad_to_multiple_of=options.pad_to_multiple_of,
            drops_unsupervised=at_least("trl", "1.9.0"),
            loss="batch_mean",
        )
        encoding = Encoding(
            eos_token_id=EOS,
            adds_eos=True,
            bos=options.add_bos_token or not self.rewritten,  # Before 1.8.0 it always adds one.
            chat=options.format == "conversational",
        )
        seen = Observation(policy=policy, encoding=encoding)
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
        return self.planned(train_kto, case, seen, options, rows, config, module=self.module)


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
