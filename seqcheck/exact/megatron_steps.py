"""Turns what a Megatron step's recipe compared into the `Step` that the model rules read."""

from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.step import Isolation, Labelled, Step, Tolerance
from seqcheck.exact.gradients import LEAKS, compared_gradient, with_weights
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
    labels = [(number, each) for number, batch in enumerate(compared["labels"]) for each in batch]
    documents = tuple(
        Labelled(name, number % source.case.layout.dp, number, np.array(tokens), np.array(own))
        for name, tokens, (number, own) in zip(names, compared["documents"], labels, strict=True)
    )
    isolation = Isolation(
        errors=tuple(zip(names, compared["logit_errors"], strict=True)),
        departures=tuple(map(departure, range(len(names)))),
    )
    step = Step(
        tolerance=tolerance,
        documents=documents,
        attention=isolation,
        whole_gradient=compared["found"],
    )
    if any((errors > tolerance.logits).any() for errors in compared["logit_errors"]):
        return replace(step, weights=LEAKS, gradient=LEAKS)
    rank, tensor = compared["worst"]
    gradient = compared_gradient(
        compared["found"],
        compared["expected"],
        lambda: zip(names, compared["by_document"], strict=False),
        loss=compared["loss"],
        expected_loss=compared["expected_loss"],
        worst=f"{tensor} on {place(rank)}",
    )
    return with_weights(replace(step, gradient=gradient), source.policy.loss)


def _name(source: Source, tokens: list[int]) -> str:
    """A pretraining sample is named by the example that it starts in."""
    origins = source.origin(np.array(tokens))
    first = origins[origins >= 0][:1]
    return source.sequence_at(int(first[0])).name if first.size else "a lone end token"
