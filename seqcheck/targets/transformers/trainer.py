"""transformers' Trainer, with its own collators: attention between documents, and the loss."""

import inspect
from dataclasses import dataclass
from functools import partial
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation, Recipe
from seqcheck.core.options import like, option
from seqcheck.core.policy import Policy
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.driver import TrainerDriver
from seqcheck.targets.trainer.engines import cut_multiple, pad_multiple_for
from seqcheck.targets.trainer.image_cases import images_option
from seqcheck.targets.trainer.options import RESUMES, LoopOptions, Needs, trainer_spec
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
EVALUATES = {"do_eval": (True,)}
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


def build_trainer(
    model: Any,
    tokenizer: Any,
    data: dict[str, Any],
    arguments: dict[str, Any],
    *,
    trainer_class: Any,
    collator: str,
    multiple: int | None,
    cut: bool,
    all_ones_mask: bool,
    use_cache: bool,
    takes_loss_kwargs: bool,
    style: str | None = None,
) -> Any:
    import transformers

    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    if collator == "flattening":
        collate = transformers.DataCollatorWithFlattening()
    else:
        collate = transformers.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=multiple)
    if style:
        collate = partial(with_pixels, collate, style)
    if cut:
        collate = partial(with_positions_and_padding, collate, multiple or 1)
    if not takes_loss_kwargs:
        refuse_loss_kwargs(model)
    model.config.use_cache = use_cache
    return (trainer_class or transformers.Trainer)(
        model=model,
        args=transformers.TrainingArguments(**arguments),
        data_collator=partial(with_all_ones_mask, collate) if all_ones_mask else collate,
        **data,
        # `batch_eval_metrics` needs one from the start. The evaluation puts its own in its place.
        **({"compute_metrics": no_metrics} if arguments.get("batch_eval_metrics") else {}),
    )


def no_metrics(prediction: Any, compute_result: bool) -> dict[str, float]:
    return {}


def train_with_trainer(
    record: Record, choices: dict[str, Any], trainer_class: Any = None, **job: Any
) -> None:
    run_trainer(record, partial(build_trainer, trainer_class=trainer_class, **choices), **job)


def with_positions_and_padding(collator: Any, multiple: int, rows: list[Row]) -> Any:
    """CP and SP need `position_ids`, and a length divisible by the number of shards."""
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
    """Many pipelines pass the tokenizer's mask along, which for a flat batch is all ones."""
    batch = collator(rows)
    return batch | {"attention_mask": batch["input_ids"].new_ones(batch["input_ids"].shape)}


def refuse_loss_kwargs(model: Any) -> None:
    """Give the model the signature of one written before `num_items_in_batch` existed."""
    inner = model.forward

    def forward(
        input_ids: Any, attention_mask: Any = None, position_ids: Any = None, labels: Any = None
    ) -> Any:
        given = {"attention_mask": attention_mask, "position_ids": position_ids, "labels": labels}
        return inner(input_ids=input_ids, **given)

    model.forward, model.accepts_loss_kwargs = forward, False


def takes_eval_dataset(trainer: Any) -> bool:
    parameters = inspect.signature(trainer).parameters.values() if trainer else ()
    return not trainer or any(
        p.name == "eval_dataset" or p.kind is p.VAR_KEYWORD for p in parameters
    )


class Trainer(TrainerDriver):
    def __init__(self, job: Job, trainer: Any = None) -> None:
        from transformers import Trainer, TrainingArguments  # noqa: F401

        super().__init__(TrainingArguments, trainer)
        cut = cut_multiple(job.layout) > 1
        own_stand_ins = [POSITIONS_AND_PADDING] if cut else []
        if job.settings.get("first_label_live") is False:  # Otherwise the search tries both.
            own_stand_ins.append(FIRST_LABELS_MASKED)
        plain: Needs = {"collator": ("seq2seq",), "model_takes_loss_kwargs": (True,)}
        if images := images_option(job, label_smoothing_factor=(0.0,), **plain):
            own_stand_ins.append(PIXELS_ADDED)
        self.spec = trainer_spec(
            job,
            self.config,
            TrainerOptions,
            {
                "all_ones_mask": not cut,
                "images": images,
                # Loss arguments came with 4.46.0. CP and SP pass `shift_labels` as one.
                "model_takes_loss_kwargs": at_least("transformers", "4.46.0") and not cut,
                "pad_to_multiple_of": pad_multiple_for(job.layout) if cut else True,
                "use_cache": True,  # Before 5.0.0 it is set in the model's config alone.
                "label_smoothing_factor": job.layout.world_size == job.layout.dp,
                **({} if takes_eval_dataset(trainer) else {"do_eval": (False,)}),
            },
            own_stand_ins=tuple(own_stand_ins),
        )

    def plan(self, case: Case) -> tuple[Observation, Recipe]:
        options = TrainerOptions.of(self.spec.values(case))
        # A model that cannot be told the step's token count is documented to average by batch.
        policy = Policy(
            pad_to_multiple_of=options.pad_to_multiple_of,
            loss="token_mean" if options.model_takes_loss_kwargs else "batch_mean",
        )
        # With no end token, even a row of one token says which example it is.
        eos = None if options.resume_from_checkpoint else EOS
        encoding = Encoding(eos_token_id=eos, images=options.image_style)
        seen = Observation(policy=policy, encoding=encoding)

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
        if options.do_eval:
            own["with_metrics"] = True
        own["choices"] |= {"style": options.images} if options.images else {}
        config = {"remove_unused_columns": False} if options.images else {}
        return self.planned(train_with_trainer, case, seen, options, rows, config, **own)


TARGET = BuiltIn(
    name="transformers.trainer",
    summary="Trainer: isolation of packed documents, and loss across accumulation",
    load=Trainer,
    libraries=("transformers", "accelerate", "datasets"),
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
)
