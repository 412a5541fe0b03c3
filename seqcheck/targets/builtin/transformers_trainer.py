"""transformers' Trainer, with its own collators: attention between documents, and the loss."""

from typing import Any

from seqcheck.case import Case
from seqcheck.observation import Encoding, Observation
from seqcheck.options import Option, flag
from seqcheck.policy import Policy
from seqcheck.targets.driver import BuiltIn, Job, at_least
from seqcheck.trace.rows import Row, token_rows
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import EOS, IGNORE

FLAT = ("flattening",)


class Trainer:
    def __init__(self, job: Job) -> None:
        from transformers import Trainer  # noqa: F401

        from seqcheck.targets.hf.training import trainer_spec

        self.spec = trainer_spec(
            job.layout,
            Option("collator", ("seq2seq", "flattening")),
            flag("all_ones_mask", collator=FLAT),
            flag("use_cache"),
            flag("first_label_live"),
            Option("model_takes_loss_kwargs", (True, False))
            if at_least("transformers", "4.46.0")
            else None,
            Option("pad_to_multiple_of", (None, 4), size=True, needs={"collator": ("seq2seq",)}),
        )

    def observe(self, case: Case, rank: int = 0) -> Observation:
        import transformers

        from seqcheck.targets.hf import alone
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
            if not counts_tokens:
                _refuse_loss_kwargs(parts.model)
            parts.model.config.use_cache = values["use_cache"]
            return transformers.Trainer(
                model=parts.model,
                args=configured(
                    transformers.TrainingArguments, parts, use_cache=values["use_cache"]
                ),
                train_dataset=parts.dataset,
                data_collator=_with_mask(collator) if values["all_ones_mask"] else collator,
            )

        seen = Observation(
            policy=policy.declaring(case.declared), encoding=Encoding(eos_token_id=EOS)
        )
        return train(seen, case, values, rows, build, objective=alone.cross_entropy)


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
    axes=("dp",),
)
