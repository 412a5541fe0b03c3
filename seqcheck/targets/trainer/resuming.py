"""Runs a real trainer again: with another seed, and from its checkpoints.

Everything here is plain, since `seqcheck script` pastes it.
"""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

from seqcheck.exact.gathering import from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.ordering import Spans, watch_epochs

RESUMED_EPOCHS = 2
WITH_STATE = {
    "optim": "adamw_torch",
    "adam_epsilon": 1e-3,
    "learning_rate": 1e-2,
    "lr_scheduler_type": "linear",
    "save_on_each_node": True,
}
"""An optimizer and a schedule that a checkpoint must restore. With the usual epsilon, Adam would
turn rounding in a gradient near zero into a whole step."""
NewTrainer = Callable[[dict[str, Any]], Any]
"""Builds the trainer again, with these changes to its config."""


def rerun(
    record: Record, new_trainer: NewTrainer, spans: Spans, other_seed: dict[str, int]
) -> None:
    """Record three epochs' order, and two under another seed. No model is run."""
    import torch

    for seed, changes, epochs in ((0, {}, 3), (1, other_seed, 2)):
        trainer = new_trainer(changes | {"num_train_epochs": epochs})
        trainer.training_step = lambda *_, to=trainer.args.device, **__: torch.zeros((), device=to)
        passes = watch_epochs(trainer, spans, epochs)
        trainer.train()
        for each in passes:
            record.add_loader_pass(**each, seed=seed)


def resume(record: Record, new_trainer: NewTrainer, spans: Spans, save_step: int) -> None:
    """Record an uninterrupted run, and a run from each of its checkpoints until one strays."""
    changes = WITH_STATE | {"num_train_epochs": RESUMED_EPOCHS}
    whole = new_trainer(changes)
    start = weights_of(whole)
    passes = watch_epochs(whole, spans, RESUMED_EPOCHS)
    saved = save_checkpoints(whole, passes, save_step)
    whole.train()
    for each in passes:
        record.add_loader_pass(**each, rerun=True)
    last_step = whole.state.global_step
    end = weights_of(whole)
    bounds = [0, *accumulate(len(each["batches"]) for each in passes)]
    for step, done in saved.items():
        if step == last_step:
            continue
        trainer = new_trainer(changes)
        resumed = watch_epochs(trainer, spans, RESUMED_EPOCHS + 1)
        stop_after(trainer, last_step)
        trainer.train(resume_from_checkpoint=f"{whole.args.output_dir}/checkpoint-{step}")
        rest = [batch for each in resumed for batch in each["batches"]]
        error = float((weights_of(trainer) - end).norm() / (end - start).norm().clamp(min=1e-6))
        # A run that ends in NaN by itself says nothing about resuming.
        weight_error = error if end.isfinite().all() else None
        # Split where the whole run's epochs end. A resumed run's own count does not matter.
        for epoch, (first, stop) in enumerate(pairwise(bounds)):
            if done < stop:
                batches = rest[max(first - done, 0) : None if stop == bounds[-1] else stop - done]
                record.add_loader_pass(
                    batches,
                    epoch=epoch,
                    skipped=max(done - first, 0),
                    resumed_from=step,
                    weight_error=weight_error,
                )
        is_wrong = rest != [batch for each in passes for batch in each["batches"]][done:]
        if any(from_every_rank(is_wrong)):  # Every rank must make the same runs.
            return


def save_checkpoints(trainer: Any, passes: list[dict[str, Any]], save_step: int) -> dict[int, int]:
    """Make the trainer save after each epoch's first step, between epochs, and after `save_step`.
    Return a dict that gains, by step, the number of batches before each checkpoint."""
    from transformers import TrainerCallback

    saved: dict[int, int] = {}

    def save(state: Any, control: Any) -> None:
        if state.global_step and state.global_step not in saved:
            saved[state.global_step] = sum(len(each["batches"]) for each in passes)
            control.should_save = True

    class Saver(TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            if passes[-1]["updates"] == 1 or state.global_step == save_step:
                save(state, control)

        def on_epoch_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            if len(passes) < RESUMED_EPOCHS:
                save(state, control)

    trainer.add_callback(Saver())
    return saved


def stop_after(trainer: Any, step: int) -> None:
    """Stop training when the epoch that reaches this step ends. A stream would never stop."""
    from transformers import TrainerCallback

    class Stopper(TrainerCallback):  # type: ignore[misc]
        def on_epoch_end(self, _: Any, state: Any, control: Any, **__: Any) -> None:
            control.should_training_stop |= state.global_step >= step

    trainer.add_callback(Stopper())


def weights_of(trainer: Any) -> Any:
    import torch

    return torch.cat([weight.detach().flatten().double() for weight in trainer.model.parameters()])
