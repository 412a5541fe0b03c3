"""Measures of a Megatron step. Its recipe has run each document alone already."""

from seqcheck.exact.gradients import gradient_distance
from seqcheck.scripts.running import Recorded


def logit_error(ranks: list[Recorded]) -> list[float]:
    """For each document, the largest logit difference."""
    return [float(each.max()) for step in ranks[0]["step"] for each in step["logit_errors"]]


def gradient_error(ranks: list[Recorded]) -> list[float]:
    """The distance from the due gradient, as a share of that gradient."""
    return [gradient_distance(step["found"], step["expected"]) for step in ranks[0]["step"]]


def loss_error(ranks: list[Recorded]) -> list[float]:
    losses = [(step["loss"], step["expected_loss"]) for step in ranks[0]["step"]]
    return [abs(logged - due) / max(due, 0.2) for logged, due in losses]


def split_error(ranks: list[Recorded], accumulated: list[Recorded]) -> list[float]:
    one, other = (run[0]["step"][0]["found"] for run in (ranks, accumulated))
    return [gradient_distance(other, one)]
