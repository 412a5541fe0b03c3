"""Turns what a Megatron step's recipe compared into the `Step` that the model rules read."""

from typing import Any

import numpy as np

from seqcheck.core.observation import Step, Tolerance
from seqcheck.exact.gradients import with_gradient
from seqcheck.trace.source import Source


def step_of(compared: dict[str, Any], source: Source, tolerance: Tolerance) -> Step:
    def place(rank: int) -> str:
        return f"rank {rank}, in pipeline stage {source.case.layout.coordinates(rank).pp}"

    def departure(document: int) -> str:
        for (layer, rank), errors in sorted(compared["departures"].items()):
            if errors[document] > tolerance.gradient / 10:
                return f"after layer {layer} on {place(rank)}"
        return ""

    names = [_name(source, tokens) for tokens in compared["documents"]]
    rank, tensor = compared["worst"]
    step = Step(
        documents=tuple(names),
        logit_errors=tuple(compared["logit_errors"]),
        departures=tuple(map(departure, range(len(names)))),
        loss=compared["loss"],
        expected_loss=compared["expected_loss"],
        gradient=compared["found"],
        worst_gradient=f"{tensor} on {place(rank)}",
        tolerance=tolerance,
    )
    if any((errors > tolerance.logits).any() for errors in step.logit_errors):
        return step  # A leak changes the gradient too, and its own rule names it.
    terms = zip(names, compared["by_document"], strict=False)
    return with_gradient(step, compared["found"], compared["expected"], lambda: terms)


def _name(source: Source, tokens: list[int]) -> str:
    """A pretraining sample is named by the example that it starts in."""
    origins = source.origin(np.array(tokens))
    first = origins[origins >= 0][:1]
    return source.sequence_at(int(first[0])).name if first.size else "a lone end token"
