"""Turns what a Megatron step's recipe compared into the `Step` that the model rules read."""

from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.step import Isolation, Labelled, Step, Tolerance
from seqcheck.exact.gradients import LEAKS, compared_gradient, with_weights
from seqcheck.trace.source import Source
from seqcheck.trace.vocabulary import IGNORE


def step_of(compared: dict[str, Any], source: Source, tolerance: Tolerance) -> Step:
    """Return the `Step` for a result of `compare_with_documents_alone`."""

    def place(rank: int) -> str:
        return f"rank {rank}, in pipeline stage {source.case.layout.coordinates(rank).pp}"

    def departure(document: int) -> str:
        for (layer, rank), errors in sorted(compared["departures"].items()):
            if errors[document] > tolerance.gradient / 10:
                return f"after layer {layer} on {place(rank)}"
        return ""

    documents = []
    for number, batch in enumerate(compared["by_batch"]):
        for each in batch:
            tokens = each["tokens"].numpy()
            labels = np.where(each["loss_mask"], each["labels"], IGNORE)
            replica = number % source.case.layout.dp
            documents.append(Labelled(_name(source, tokens), replica, number, tokens, labels))
    names = [document.name for document in documents]
    isolation = Isolation(
        errors=tuple(zip(names, compared["logit_errors"], strict=True)),
        departures=tuple(map(departure, range(len(names)))),
    )
    step = Step(
        tolerance=tolerance,
        documents=tuple(documents),
        attention=isolation,
        whole_gradient=compared["found"],
    )
    if not isolation.holds(tolerance):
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


def _name(source: Source, tokens: Any) -> str:
    """Return the name of the example in which a document, or a pretraining sample, starts."""
    for origin in source.origin(tokens):
        if origin >= 0:
            return source.sequence_at(origin).name
    return "a lone end token"
