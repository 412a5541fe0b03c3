"""Follows which examples a real trainer takes.

Everything here is plain, since `seqcheck script` pastes it. `spans` gives each example's first
and last token id, or None for one that its ids do not tell from the others.
"""

from collections.abc import Mapping
from typing import Any

from seqcheck.exact.gathering import from_every_rank
from seqcheck.targets.recipe import Record
from seqcheck.targets.trainer.recording import before_each

Spans = list[tuple[int, int] | None]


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


def watch_epochs(trainer: Any, spans: Spans, epochs: int) -> list[dict[str, Any]]:
    """Return a list that gains a loader pass for each epoch. Training stops after `epochs`."""
    from transformers import TrainerCallback

    passes: list[dict[str, Any]] = []

    def note(inputs: dict[str, Any]) -> None:
        passes[-1]["batches"].append(examples_in(inputs, spans))

    class EpochWatcher(TrainerCallback):  # type: ignore[misc]
        def on_epoch_begin(self, *_: Any, train_dataloader: Any, **__: Any) -> None:
            promised = length_of(train_dataloader)
            passes.append({"batches": [], "promised": promised, "epoch": len(passes), "updates": 0})

        def on_step_end(self, *_: Any, **__: Any) -> None:
            passes[-1]["updates"] += 1

        def on_epoch_end(self, _: Any, __: Any, control: Any, **___: Any) -> None:
            control.should_training_stop |= len(passes) == epochs

    before_each(trainer, "training_step", note)
    trainer.add_callback(EpochWatcher())
    return passes


def is_uneven(record: Record, trainer: Any, spans: Spans) -> bool:
    """Return whether a stream gives the ranks unequal numbers of batches, and if so record the
    pass. Training on it would hang, since DDP waits for the missing batch until its timeout."""
    batches = [examples_in(batch, spans) for batch in trainer.get_train_dataloader()]
    if differ := len({*from_every_rank(len(batches))}) > 1:
        record.add_loader_pass(batches)
    return differ
