"""Follows a real trainer's evaluation. `seqcheck script` pastes all of this."""

from collections.abc import Iterator
from typing import Any

from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.ordering import Spans, examples_in, length_of
from seqcheck.targets.trainer.recording import before_each

EVAL_NAME = "rows"


def evaluation_arguments(trainer: Any, how: str, rows: Any) -> dict[str, Any]:
    """Return the arguments of `trainer.evaluate`. Where TRL overrides that method, it takes raw
    rows. Any other needs the rows that the trainer has prepared."""
    if not how.startswith("passed"):
        return {}
    owners = [base.__module__ for base in type(trainer).__mro__ if "evaluate" in vars(base)]
    given = rows if any(owner.startswith("trl.") for owner in owners) else trainer.eval_dataset
    return {"eval_dataset": {EVAL_NAME: given} if how == "passed_named" else given}


def evaluate(
    record: Record,
    trainer: Any,
    get_loader: Any,
    passed: dict[str, Any],
    spans: Spans,
    steps: list[dict[str, Any]],
    with_metrics: bool,
) -> None:
    """Evaluate, and record the whole evaluation as one step. Also record the order of examples,
    the order of a second pass over the loader, and the labels that `compute_metrics` is given."""
    import torch

    torch.rand(1)  # Training would have moved the global random state by now.
    loader = get_loader()
    earlier = [examples_in(batch, spans) for batch in loader]
    batches: list[list[int]] = []

    def compute_metrics(prediction: Any, compute_result: bool = True) -> dict[str, float]:
        labels = [label for label in flattened(prediction.label_ids) if label >= 0]
        record.metric_labels = (record.metric_labels or []) + labels
        return {}

    def loop(*args: Any, **kwargs: Any) -> Any:
        # Rows that are passed have just been prepared, which may have run a reference pass.
        record.new_epoch()
        for step in steps:
            step["forwards"].clear()
        return real_loop(*args, **kwargs)

    real_loop = trainer.evaluation_loop
    trainer.evaluation_loop = loop
    before_each(trainer, "prediction_step", lambda each: batches.append(examples_in(each, spans)))
    if with_metrics:
        trainer.compute_metrics = compute_metrics
    metrics = trainer.evaluate(**passed)
    loss = metrics.get("eval_loss", metrics.get(f"eval_{EVAL_NAME}_loss"))
    record.add_loader_pass(batches, promised=length_of(loader))
    record.add_loader_pass(earlier, rerun=True)
    record.steps = [step | {"loss": loss, "is_evaluation": True} for step in steps]


def flattened(nested: Any) -> Iterator[int]:
    if isinstance(nested, list | tuple):
        for part in nested:
            yield from flattened(part)
    else:
        yield from nested.flatten().tolist()
