"""Records which examples a real trainer takes: in training, evaluation, reruns and resumed runs.

Everything here is plain, since `seqcheck script` pastes it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from math import inf
from typing import Any

from seqcheck.exact.gathering import RecordedStep, from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.recording import before_each, listen

Spans = Sequence[tuple[int, int] | None]
"""Each example's first and last token id, or None if its ids do not tell it from the others."""
NewTrainer = Callable[..., Any]
"""Builds the trainer again. The keyword arguments change its config."""
EVAL_NAME = "rows"
RESUMED_EPOCHS = 2
WITH_STATE = {
    "optim": "adamw_torch",
    "adam_epsilon": 1e-3,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "linear",
    "save_on_each_node": True,
    "num_train_epochs": RESUMED_EPOCHS,
}
"""An optimizer and a schedule that a checkpoint must restore. With the usual epsilon, Adam would
turn rounding in a gradient near zero into a whole step."""


def examples_in(batch: Mapping[str, Any], spans: Spans) -> list[int]:
    """Return the examples in a batch, in the order of their first tokens. KL rows, such as KTO's,
    are left out, since they hold other examples' completions."""
    keys = [key for key in batch if key.endswith("input_ids") and not key.startswith("KL_")]
    example_of = {t: i for i, span in enumerate(spans) if span for t in range(span[0], span[1] + 1)}
    tokens = (token for key in keys for token in batch[key].flatten().tolist())
    return list(dict.fromkeys(example_of[token] for token in tokens if token in example_of))


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


def watch_epochs(
    trainer: Any, spans: Spans, epochs: int, last_step: float = inf
) -> list[dict[str, Any]]:
    """Return a list that gains a loader pass for each epoch.

    Training stops after `epochs`, or after the epoch that reaches `last_step`. On a stream it would
    not stop by itself.
    """
    passes: list[dict[str, Any]] = []

    def begin(event: dict[str, Any]) -> None:
        promised = length_of(event["train_dataloader"])
        passes.append({"batches": [], "promised": promised, "epoch": len(passes), "updates": 0})

    def count_update(_: Any) -> None:
        passes[-1]["updates"] += 1

    def end(_: Any) -> None:
        if len(passes) == epochs or trainer.state.global_step >= last_step:
            trainer.control.should_training_stop = True

    before_each(
        trainer, "training_step", lambda b: passes[-1]["batches"].append(examples_in(b, spans))
    )
    listen(trainer, on_epoch_begin=begin, on_step_end=count_update, on_epoch_end=end)
    return passes


def batches_in(passes: list[dict[str, Any]]) -> list[list[int]]:
    return [batch for each in passes for batch in each["batches"]]


def watch_updates(trainer: Any, passes: list[dict[str, Any]]) -> list[int]:
    """Return a list that gains, at each optimizer step, the number of batches taken so far."""
    taken: list[int] = []
    listen(trainer, on_step_end=lambda _: taken.append(len(batches_in(passes))))
    return taken


def add_passes(record: Record, passes: list[dict[str, Any]], **which_run: Any) -> None:
    for each in passes:
        record.add_loader_pass(**each, **which_run)


def is_uneven(record: Record, trainer: Any, spans: Spans) -> bool:
    """Return whether a stream gives the ranks unequal numbers of batches, and if so record the
    pass. Training on it would hang, since DDP waits for the missing batch until its timeout."""
    batches = [examples_in(batch, spans) for batch in trainer.get_train_dataloader()]
    if differ := len({*from_every_rank(len(batches))}) > 1:
        record.add_loader_pass(batches)
    return differ


def evaluate(
    record: Record,
    trainer: Any,
    get_loader: Any,
    how: str,
    rows: Any,
    spans: Spans,
    steps: list[RecordedStep],
    with_metrics: bool,
) -> None:
    """Evaluate, and record the whole evaluation as one step. Also record the order of examples,
    the order of a second pass over the loader, and the labels that `compute_metrics` is given.

    `how` is the option `eval_dataset`, which says whether the `rows` are passed to `evaluate`.
    """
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
    # Where TRL overrides `evaluate`, it takes raw rows. Any other takes rows that are prepared.
    owners = [base.__module__ for base in type(trainer).__mro__ if "evaluate" in vars(base)]
    if not any(owner.startswith("trl.") for owner in owners):
        rows = trainer.eval_dataset
    if how.startswith("passed"):
        metrics = trainer.evaluate(eval_dataset=rows if how == "passed" else {EVAL_NAME: rows})
    else:
        metrics = trainer.evaluate()
    record.add_loader_pass(batches, promised=length_of(loader))
    record.add_loader_pass(earlier, rerun=True)
    loss = metrics.get("eval_loss", metrics.get(f"eval_{EVAL_NAME}_loss"))
    record.steps = [step | {"loss": loss, "is_evaluation": True} for step in steps]


def flattened(nested: Any) -> Iterator[int]:
    if isinstance(nested, list | tuple):
        for part in nested:
            yield from flattened(part)
    else:
        yield from nested.flatten().tolist()


def skip_model(trainer: Any) -> None:
    """Replace the training step by one that runs no model."""
    import torch

    trainer.training_step = lambda *_, **__: torch.zeros((), device=trainer.args.device)


def rerun(record: Record, new_trainer: NewTrainer, spans: Spans, seed_field: str) -> None:
    """Record three epochs' order, and two with another value of `seed_field`. No model is run."""
    for seed, changes, epochs in ((0, {}, 3), (1, {seed_field: 1000}, 2)):
        trainer = new_trainer(**changes, num_train_epochs=epochs)
        skip_model(trainer)
        passes = watch_epochs(trainer, spans, epochs)
        trainer.train()
        add_passes(record, passes, seed=seed)


def resume(record: Record, new_trainer: NewTrainer, spans: Spans, save_step: int) -> None:
    """Record an uninterrupted run, and a run from each of its checkpoints."""
    whole = new_trainer(**WITH_STATE)
    start = weights_of(whole)
    passes = watch_epochs(whole, spans, RESUMED_EPOCHS)
    saved = save_checkpoints(whole, passes, save_step)
    whole.train()
    add_passes(record, passes, rerun=True)
    last_step = whole.state.global_step
    saved.pop(last_step, None)
    end = weights_of(whole)
    bounds = [0, *accumulate(len(each["batches"]) for each in passes)]
    for step, done in saved.items():
        trainer = new_trainer(**WITH_STATE)
        resumed = watch_epochs(trainer, spans, RESUMED_EPOCHS + 1, last_step)
        updates = watch_updates(trainer, resumed)
        trainer.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-{step}")
        rest = batches_in(resumed)
        error = float((weights_of(trainer) - end).norm() / (end - start).norm().clamp(min=1e-6))
        # Split where the whole run's epochs end. A resumed run's own count does not matter.
        for epoch, (first, stop) in enumerate(pairwise(bounds)):
            if done < stop:
                record.add_loader_pass(
                    rest[max(first - done, 0) : None if stop == bounds[-1] else stop - done],
                    epoch=epoch,
                    skipped=max(done - first, 0),
                    resumed_from=step,
                    last_step=step + sum(done + taken <= stop for taken in updates),
                    # A run that ends in NaN by itself says nothing about resuming.
                    weight_error=error if end.isfinite().all() else None,
                )


def save_checkpoints(trainer: Any, passes: list[dict[str, Any]], save_step: int) -> dict[int, int]:
    """Make the trainer save after each epoch's first step, between epochs, and after `save_step`.
    Return a dict that gains, by step, the number of batches before each checkpoint."""
    saved: dict[int, int] = {}

    def save_if(is_due: bool) -> None:
        step = trainer.state.global_step
        if is_due and step and step not in saved:
            saved[step] = len(batches_in(passes))
            trainer.control.should_save = True

    listen(
        trainer,
        on_step_end=lambda _: save_if(
            passes[-1]["updates"] == 1 or trainer.state.global_step == save_step
        ),
        on_epoch_end=lambda _: save_if(len(passes) < RESUMED_EPOCHS),
    )
    return saved


def weights_of(trainer: Any) -> Any:
    import torch

    return torch.cat([weight.detach().flatten().double() for weight in trainer.model.parameters()])
