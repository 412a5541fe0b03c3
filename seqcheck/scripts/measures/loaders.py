"""Measures of a loader. `passes` holds, for each rank, the passes that it recorded."""

from typing import Any

Passes = list[list[dict[str, Any]]]


def whole_epochs(passes: Passes, seed: int = 0, rerun: bool = False) -> list[Any]:
    """For each uninterrupted epoch of one loader, each rank's batches of example numbers."""

    def is_wanted(seen: dict[str, Any]) -> bool:
        loader = seen.get("seed", 0), seen.get("rerun", False)
        return loader == (seed, rerun) and seen.get("skipped") is None

    by_rank = [[seen["batches"] for seen in own if is_wanted(seen)] for own in passes]
    return list(zip(*by_rank, strict=True))


def examples_drawn(passes: Passes, epoch: int) -> list[int]:
    return [index for own in whole_epochs(passes)[epoch] for batch in own for index in batch]


def examples_seen(passes: Passes, epoch: int) -> list[int]:
    return [len(set(examples_drawn(passes, epoch)))]


def repeated_examples(passes: Passes, epoch: int) -> list[int]:
    drawn = examples_drawn(passes, epoch)
    return [len(drawn) - len(set(drawn))]


def length(passes: Passes) -> list[Any]:
    """The number of batches in each pass, beside the loader's len()."""
    whole = [seen for own in passes for seen in own if seen.get("skipped") is None]
    return [(len(s["batches"]), s["promised"]) for s in whole if s.get("promised") is not None]


def step_spread(passes: Passes, epoch: int) -> list[int]:
    """The most steps that a rank takes, less the fewest. An empty batch is no step."""
    steps = [sum(len(batch) > 0 for batch in own) for own in whole_epochs(passes)[epoch]]
    return [max(steps) - min(steps)]


def updates(passes: Passes, epoch: int) -> list[int]:
    """The optimizer steps of that epoch."""
    return [own[epoch]["updates"] for own in passes]


def all_updates(passes: Passes) -> list[int]:
    return [sum(seen["updates"] for seen in own) for own in passes]


def weight_error(passes: Passes) -> list[float]:
    """How far each resumed run's weights end from those of the uninterrupted run."""
    errors = [seen.get("weight_error") for own in passes for seen in own]
    return [error for error in errors if error is not None]


def rerun_order(passes: Passes) -> list[Any]:
    """Each epoch of a second run with the same seed, beside that of the first run."""
    return list(zip(whole_epochs(passes, rerun=True), whole_epochs(passes), strict=False))


def orders_by_epoch(passes: Passes) -> list[int]:
    """The number of different orders among the epochs."""
    return [len(set(map(repr, whole_epochs(passes))))]


def orders_by_seed(passes: Passes) -> list[int]:
    """The number of different orders that two seeds give."""
    other = whole_epochs(passes, seed=1)
    return [1 if whole_epochs(passes)[: len(other)] == other else 2]


def resumed_order(passes: Passes, epoch: int) -> list[Any]:
    """A rank's batches after resuming in that epoch, beside those that were left."""
    # A trainer's checkpoints come from a second run, which may be the only one of two epochs.
    epochs = max(whole_epochs(passes), whole_epochs(passes, rerun=True), key=len)
    return [
        (seen["batches"], whole[seen["skipped"] :])
        for own, whole in zip(passes, epochs[epoch], strict=True)
        for seen in own
        if seen.get("skipped") is not None and seen.get("epoch", 0) == epoch
    ]
