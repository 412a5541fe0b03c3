"""transformers' Trainer, with its own collators: attention between documents, and the loss."""

from dataclasses import replace
from typing import Any

from seqcheck.core.case import Case
from seqcheck.core.observation import Encoding, Observation
from seqcheck.core.options import Option, flag
from seqcheck.core.policy import Policy
from seqcheck.core.spec import Observes
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.targets.hf.engines import Engine, cut_multiple, pad_multiple_for
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

FLAT = ("flattening",)
RESUMES = Option("resume_from_checkpoint", (False, False, True), needs={"streaming": (False,)})
"""A Trainer cannot tell which pass over a stream a checkpoint lies in."""


class Trainer:
    def __init__(self, job: Job, trainer: Any = None) -> None:
        import transformers

        from seqcheck.targets.hf.trainer_options import trainer_spec

        self.trainer = trainer or transformers.Trainer
        multiple = Option(
            "pad_to_multiple_of", (None, 4), size=True, needs={"collator": ("seq2seq",)}
        )
        self.spec = trainer_spec(
            job,
            Option("collator", ("seq2seq", "flattening")),
            flag("all_ones_mask", collator=FLAT) if cut_multiple(job.layout) == 1 else None,
            flag("use_cache"),
            flag("first_label_live"),
            Option("model_takes_loss_kwargs", (True, False))
            # A cut hands the model `shift_labels`, so it needs one that takes loss arguments.
            if at_least("transformers", "4.46.0") and cut_multiple(job.layout) == 1
            else None,
            multiple if cut_multiple(job.layout) == 1 else pad_multiple_for(job.layout),
        )
        if not Engine.of(job).is_distributed:
            self.spec = replace(
                self.spec,
                options=(*self.spec.options, RESUMES),
                observes=self.spec.observes | Observes.RESUMING,
            )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        import transformers

        from seqcheck.targets.hf import per_document, resuming
        from seqcheck.targets.hf.training import Parts, configured, train

        values: dict[str, Any] = self.spec.values(case)
        counts_tokens = values.get("model_takes_loss_kwargs", True)
        # A model that cannot be told the step's token count is documented to average by batch.
        policy = Policy(
            pad_to_multiple_of=values["pad_to_multiple_of"],
            loss="token_mean" if counts_tokens else "batch_mean",
        )

        def rows(source: Source) -> list[Row]:
            made = token_rows(source)
            for row in made if not values["first_label_live"] else ():
                row["labels"][:1] = [IGNORE] * bool(row["labels"])
            return made

        def build(parts: Parts) -> Any:
            if values["collator"] == "flattening":
                collator = transformers.DataCollatorWithFlattening()
            else:
                collator = transformers.DataCollatorForSeq2Seq(
                    parts.tokenizer, pad_to_multiple_of=values["pad_to_multiple_of"]
                )
            if cut_multiple(case.layout) > 1:
                collator = _ready_to_cut(collator, values["pad_to_multiple_of"])
            if not counts_tokens:
                _refuse_loss_kwargs(parts.model)
            parts.model.config.use_cache = values["use_cache"]
            return self.trainer(
                model=parts.model,
                args=configured(
                    transformers.TrainingArguments, parts, use_cache=values["use_cache"]
                ),
                train_dataset=parts.dataset,
                data_collator=_with_mask(collator) if values.get("all_ones_mask") else collator,
            )

        seen = Observation(
            policy=policy.declaring(case.declared), encoding=Encoding(eos_token_id=EOS)
        )
        train(seen, case, values, rows, build, objective=per_document.cross_entropy)
        if values.get(RESUMES.name) and seen.steps and not case.has_empty_rows:
            resuming.observe(seen, case, values, build)
        return seen


def _ready_to_cut(collator: Any, multiple: int) -> Any:
    """A cut is documented to need positions and a width that it divides. Each of these collators
    gives only one of the two."""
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


def _with_mask(collator: Any) -> Any:
    """Many pipelines pass the tokenizer's mask along, which for a flat batch is all ones."""

    def collate(rows: list[Row]) -> Any:
        batch = collator(rows)
        return batch | {"attention_mask": batch["input_ids"].new_ones(batch["input_ids"].shape)}

    return collate


def _refuse_loss_kwargs(model: Any) -> None:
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

    model.forward, model.accepts_loss_kwargs = forward, False


TARGET = BuiltIn(
    name="transformers.trainer",
    summary="Trainer: isolation of packed documents, and loss across accumulation",
    load=Trainer,
    libraries=("transformers", "accelerate", "datasets"),
    runs_deepspeed=True,
    axes=("dp", "tp", "cp", "sp"),
)
