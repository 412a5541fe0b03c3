"""Measures of a Megatron step. Its recipe has run each document alone already."""

from seqcheck.exact.gradients import gradient_distance
from seqcheck.targets.recipe import Record


def logit_error(ranks: list[Record]) -> list[float]:
    """For each document, the largest logit difference."""
    return [float(each.max()) for step in ranks[0].steps for each in step["logit_errors"]]


def gradient_error(ranks: list[Record]) -> list[float]:
    """The distance from the due gradient, as a share of that gradient."""
    return [gradient_distance(step["found"], step["expected"]) for step in ranks[0].steps]


def loss_error(ranks: list[Record]) -> list[float]:
    losses = [(step["loss"], step["expected_loss"]) for step in ranks[0].steps]
    return [abs(logged - due) / max(due, 0.2) for logged, due in losses]


def split_error(ranks: list[Record], accumulated: list[Record]) -> list[float]:
    one, other = (run[0].steps[0]["found"] for run in (ranks, accumulated))
    return [gradient_distance(other, one)]
