"""transformers' Trainer, with its own collators: attention between documents, and the loss."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.layout import width_multiple
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import like, option
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Inputs
from seqcheck.targets.driver import BuiltIn, Job
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer import releases
from seqcheck.targets.trainer.driver import TrainerDriver, those_in_force
from seqcheck.targets.trainer.engines import pad_multiple_for
from seqcheck.targets.trainer.options import EVALUATES, RESUMES, LoopOptions
from seqcheck.targets.trainer.recipe import run_trainer
from seqcheck.tiny.vision import image_inputs
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

POSITIONS_AND_PADDING = (
    "seqcheck adds position_ids to padded batches and pads flattened ones, since CP and SP need "
    "both and each collator gives only one"
)
PIXELS_ADDED = "with images, seqcheck adds the pixels and token types to each batch"
FIRST_LABELS_MASKED = "with first_label_live=false, seqcheck masks each row's first label"
GATHERS = EVALUATES | {"prediction_loss_only": (False,)}


@dataclass(frozen=True, kw_only=True)
class TrainerOptions(LoopOptions):
    collator: str = option("seq2seq", "flattening")
    all_ones_mask: bool = option(False, True, needs={"collator": ("flattening",)})
    first_label_live: bool = option(False, True)
    model_takes_loss_kwargs: bool = option(True, False)
    pad_to_multiple_of: int | None = option(None, 4, size=True, needs={"collator": ("seq2seq",)})
    resume_from_checkpoint: bool = like(RESUMES)
    label_smoothing_factor: float = option(0.0, 0.0, 0.0, 0.0, 0.25)
    prediction_loss_only: bool = option(False, False, True, needs=EVALUATES)
    eval_do_concat_batches: bool = option(True, False, needs=GATHERS)
    eval_use_gather_object: bool = option(False, True, needs=GATHERS)
    eval_accumulation_steps: int | None = option(None, 1, size=True, needs=GATHERS)
    batch_eval_metrics: bool = option(False, True, needs=GATHERS)


def train_with_collator(
    record: Record,
    collator: str,
    multiple: int | None,
    cut: bool,
    all_ones_mask: bool,
    use_cache: bool,
    takes_loss_kwargs: bool,
    style: str | None,
    **job: Any,
) -> None:
    """Run the trainer with one of transformers' collators. `style` is that of the images."""
    import transformers

    def with_collator(model: Any, tokenizer: Any, config: Any) -> dict[str, Any]:
        tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
        if collator == "flattening":
            collate = transformers.DataCollatorWithFlattening()
        else:
            collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple)
        if style:
            collate = partial(with_pixels, collate, style)
        if cut:
            collate = partial(with_positions_and_padding, collate, multiple or 1)
        if all_ones_mask:
            collate = partial(with_all_ones_mask, collate)
        if not takes_loss_kwargs:
            refuse_loss_kwargs(model)
        model.config.use_cache = use_cache
        more = {"data_collator": collate}
        if config.batch_eval_metrics:  # The trainer needs one now. The evaluation replaces it.
            more["compute_metrics"] = lambda prediction, compute_result: {}
        return more

    run_trainer(record, with_collator, **job)


def with_positions_and_padding(collator: Any, multiple: int, rows: list[Row]) -> Any:
    """Collate, then add `position_ids` and pad to a multiple of the shards, as CP and SP need."""
    import torch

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


def with_pixels(collator: Any, style: str, rows: list[Row]) -> Any:
    batch = dict(collator([{key: row[key] for key in ("input_ids", "labels")} for row in rows]))
    images = [image for row in rows for image in row["images"]]
    return batch | image_inputs(style, batch["input_ids"], images)


def with_all_ones_mask(collator: Any, rows: list[Row]) -> Any:
    """Collate, then add a mask of ones, as a pipeline that passes the tokenizer's mask on does."""
    batch = collator(rows)
    return batch | {"attention_mask": batch["input_ids"].new_ones(batch["input_ids"].shape)}


def refuse_loss_kwargs(model: Any) -> None:
    """Give the model the signature of one written before `num_items_in_batch` existed."""
    inner = model.forward

    def forward(
        input_ids: Any, attention_mask: Any = None, position_ids: Any = None, labels: Any = None
    ) -> Any:
        return inner(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            labels=labels,
        )

    model.forward = forward
    model.accepts_loss_kwargs = False


def takes_eval_dataset(trainer: Any) -> bool:
    parameters = inspect.signature(trainer).parameters.values()
    return any(p.name == "eval_dataset" or p.kind is p.VAR_KEYWORD for p in parameters)


class Trainer(TrainerDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        super().__init__(job, "transformers", "Trainer", "TrainingArguments", trainer)
        self.is_cut = cut = width_multiple(job.layout) > 1
        images = self.images_option(
            "grid",
            "fixed",
            label_smoothing_factor=(0.0,),
            collator=("seq2seq",),
            model_takes_loss_kwargs=(True,),
        )
        in_force = {
            POSITIONS_AND_PADDING: cut,
            # Unless it is set, the search tries both.
            FIRST_LABELS_MASKED: job.settings.get("first_label_live") is False,
            PIXELS_ADDED: images,
        }
        self.spec = self.trainer_spec(
            TrainerOptions,
            {
                "all_ones_mask": not cut,
                "images": images,
                # CP and SP pass `shift_labels` as a loss argument.
                "model_takes_loss_kwargs": releases.LOSS_ARGUMENTS.holds and not cut,
                "pad_to_multiple_of": pad_multiple_for(job.layout) if cut else True,
                "use_cache": True,  # Before 5.0.0 it is set in the model's config alone.
                "label_smoothing_factor": not self.engine.sharding,
                **({"do_eval": (False,)} if trainer and not takes_eval_dataset(trainer) else {}),
            },
            Inputs(),
            those_in_force(in_force),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = TrainerOptions.of(self.spec.values(case))
        # A model that cannot be told the step's token count is documented to average by batch.
        policy = Policy(
            pad_to_multiple_of=options.pad_to_multiple_of,
            loss="token_mean" if options.model_takes_loss_kwargs else "batch_mean",
        )
        # With no EOS, even a row of one token says which example it is.
        eos = None if options.resume_from_checkpoint else EOS
        encoding = Encoding(eos_token_id=eos, images=options.image_style)
        seen = Observation(policy=policy, encoding=encoding)

        def rows(source: Source) -> list[Row]:
            made = token_rows(source)
            for row in made:
                if row["labels"] and not options.first_label_live:
                    row["labels"][0] = IGNORE
            return made

        return self.planned(
            case,
            seen,
            options,
            rows,
            {"remove_unused_columns": False} if options.images else {},
            recipe=train_with_collator,
            collator=options.collator,
            multiple=options.pad_to_multiple_of,
            cut=self.is_cut,
            all_ones_mask=options.all_ones_mask,
            use_cache=options.use_cache,
            takes_loss_kwargs=options.model_takes_loss_kwargs,
            style=options.images,
            with_metrics=options.do_eval,
        )


TARGET = BuiltIn(
    name="transformers.trainer",
    summary="Trainer: isolation of packed documents, and loss across accumulation",
    load=Trainer,
    libraries=("transformers", "accelerate", "datasets"),
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
)
