"""transformers' Trainer, with its own collators: attention between documents, and the loss."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, LoaderRun, Observation, Recipe
from seqcheck.core.options import Option, like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Observes
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.hf.engines import Engine, cut_multiple, pad_multiple_for
from seqcheck.targets.hf.resuming import resume_from_checkpoints
from seqcheck.targets.hf.trainer_driver import TrainerDriver, fits_model
from seqcheck.targets.hf.trainer_options import LoopOptions, trainer_spec
from seqcheck.targets.hf.training import run_trainer
from seqcheck.targets.recipe import Record
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

RESUMES = Option("resume_from_checkpoint", (False, False, True), needs={"streaming": (False,)})
"""A Trainer cannot tell which pass over a stream a checkpoint lies in."""
POSITIONS_AND_PADDING = (
    "seqcheck adds position_ids to padded batches and pads flattened ones, since CP and SP need "
    "both and each collator gives only one"
)
FIRST_LABELS_MASKED = "with first_label_live=false, seqcheck masks each row's first label"


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(LoopOptions):
    collator: str = option("seq2seq", "flattening")
    all_ones_mask: bool = option(False, True, needs={"collator": ("flattening",)})
    use_cache: bool = option(False, True)
    first_label_live: bool = option(False, True)
    model_takes_loss_kwargs: bool = option(True, False)
    pad_to_multiple_of: int | None = option(None, 4, size=True, needs={"collator": ("seq2seq",)})
    resume_from_checkpoint: bool = like(RESUMES)


def build_trainer(
    model: Any,
    tokenizer: Any,
    dataset: Any,
    arguments: dict[str, Any],
    *,
    trainer_class: Any,
    collator: str,
    multiple: int | None,
    cut: bool,
    all_ones_mask: bool,
    use_cache: bool,
    takes_loss_kwargs: bool,
) -> Any:
    import transformers

    if collator == "flattening":
        collate = transformers.DataCollatorWithFlattening()
    else:
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple)
    if cut:
        collate = with_positions_and_padding(collate, multiple or 1)
    if not takes_loss_kwargs:
        refuse_loss_kwargs(model)
    model.config.use_cache = use_cache
    return (trainer_class or transformers.Trainer)(
        model=model,
        args=transformers.TrainingArguments(**arguments),
        train_dataset=dataset,
        data_collator=with_all_ones_mask(collate) if all_ones_mask else collate,
    )


def train_with_trainer(
    record: Record, choices: dict[str, Any], trainer_class: Any = None, **job: Any
) -> None:
    run_trainer(record, partial(build_trainer, trainer_class=trainer_class, **choices), **job)


def train_and_resume(
    record: Record,
    choices: dict[str, Any],
    resumed_rows: list[Row],
    trainer_class: Any = None,
    **job: Any,
) -> None:
    build = partial(build_trainer, trainer_class=trainer_class, **choices)
    run_trainer(record, build, **job)
    resume_from_checkpoints(record, build, resumed_rows, job["arguments"], job["model_options"])


def with_positions_and_padding(collator: Any, multiple: int) -> Any:
    """CP and SP need `position_ids`, and a length divisible by the number of shards."""
    import torch

    def collate(rows: list[Row]) -> Any:
        batch = dict(collator(rows))
        count, width = batch["input_ids"].shape
        batch.setdefault("position_ids", torch.arange(width).repeat(count, 1))
        more = torch.arange(1, 1 + -width % multiple).repeat(count, 1)
        filler = {
            "input_ids": torch.full_like(more, PAD),
            "labels": torch.full_like(more, IGNORE),
            "position_ids": batch["position_ids"][:, -1:] + more,
        }
        return batch | {key: torch.cat([batch[key], tail], 1) for key, tail in filler.items()}

    return collate


def with_all_ones_mask(collator: Any) -> Any:
    """Many pipelines pass the tokenizer's mask along, which for a flat batch is all ones."""

    def collate(rows: list[Row]) -> Any:
        batch = collator(rows)
        return batch | {"attention_mask": batch["input_ids"].new_ones(batch["input_ids"].shape)}

    return collate


def refuse_loss_kwargs(model: Any) -> None:
    """Give the model the signature of one written before `num_items_in_batch` existed."""
    inner = model.forward

    def forward(
        input_ids: Any, attention_mask: Any = None, position_ids: Any = None, labels: Any = None
    ) -> Any:
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        return inner(input_ids=input_ids, **given)

    model.forward, model.accepts_loss_kwargs = forward, False


class Trainer(TrainerDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        from transformers import Trainer, TrainingArguments  # noqa: F401

        super().__init__(TrainingArguments, trainer)
        cut = cut_multiple(job.layout) > 1
        own_stand_ins = [POSITIONS_AND_PADDING] if cut else []
        if job.settings.get("first_label_live") is False:  # Otherwise the search tries both.
            own_stand_ins.append(FIRST_LABELS_MASKED)
        self.spec = trainer_spec(
            job,
            TrainerOptions,
            {
                "all_ones_mask": not cut,
                # Loss arguments came with 4.46.0. CP and SP pass `shift_labels` as one.
                "model_takes_loss_kwargs": at_least("transformers", "4.46.0") and not cut,
                "pad_to_multiple_of": pad_multiple_for(job.layout) if cut else True,
                "resume_from_checkpoint": False,  # It comes last, after `streaming` that it needs.
            },
            own_stand_ins=tuple(own_stand_ins),
        )
        if not Engine.of(job).is_distributed:
            self.spec = replace(
                self.spec,
                options=(*self.spec.options, RESUMES),
                observes=self.spec.observes | Observes.RESUMING,
            )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = TrainerOptions.of(self.spec.values(case))
        # A model that cannot be told the step's token count is documented to average by batch.
        policy = Policy(
            pad_to_multiple_of=options.pad_to_multiple_of,
            loss="token_mean" if options.model_takes_loss_kwargs else "batch_mean",
        )
        seen = Observation(policy=policy, encoding=Encoding(eos_token_id=EOS))

        def rows(source: Source) -> list[Row]:
            made = token_rows(source)
            for row in made:
                if row["labels"] and not options.first_label_live:
                    row["labels"][0] = IGNORE
            return made

        own: dict[str, Any] = {
            "choices": {
                "collator": options.collator,
                "multiple": options.pad_to_multiple_of,
                "cut": cut_multiple(case.layout) > 1,
                "all_ones_mask": options.all_ones_mask,
                "use_cache": options.use_cache,
                "takes_loss_kwargs": options.model_takes_loss_kwargs,
            }
        }
        if options.resume_from_checkpoint and fits_model(case, options) and not case.has_empty_rows:
            # With no end token, even a row of one token says which example it is.
            own["resumed_rows"] = token_rows(Source(case, Encoding(), Policy()))
            seen.loading = LoaderRun(passes=[], step_size=options.per_device_train_batch_size)
        recipe: Any = train_and_resume if seen.loading else train_with_trainer
        return self.planned(recipe, case, seen, options, rows, {}, **own)

    def finish(self, case: Case, seen: Observation, others: dict[str, list[Any]]) -> None:
        super().finish(case, seen, others)
        if seen.crash or not seen.steps:
            seen.loading = None  # Only whole runs can be compared.


TARGET = BuiltIn(
    name="transformers.trainer",
    summary="Trainer: isolation of packed documents, and loss across accumulation",
    load=Trainer,
    libraries=("transformers", "accelerate", "datasets"),
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
)
