"""Turns the optimizer steps that a recipe recorded into the `Step`s that the model rules read."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from seqcheck.core.case import Case
from seqcheck.core.observation import Array, Observation
from seqcheck.core.step import (
    FULL_PRECISION,
    Absent,
    Evaluation,
    Isolation,
    Labelled,
    Step,
    Tolerance,
)
from seqcheck.exact.documents_alone import (
    Document,
    applied_gradient,
    cross_entropy_terms,
    dpo_terms,
    evaluation_losses,
    gradient_of,
    logit_errors,
)
from seqcheck.exact.gathering import RecordedStep, gather
from seqcheck.exact.gradients import LEAKS, compared_gradient, with_weights
from seqcheck.reference.images import image_positions
from seqcheck.tiny.vision import image_inputs
from seqcheck.trace.source import Source
from seqcheck.trace.traced import Stage, TracedBatch
from seqcheck.trace.vocabulary import IMAGE

_UNKNOWN_LOSS = Absent("seqcheck has no formula for its loss, or the loss is undefined")


def measure(
    steps: list[RecordedStep],
    model: Any,
    case: Case,
    seen: Observation,
    knows_loss: bool = True,
    tolerance: Tolerance = FULL_PRECISION,
) -> list[Step]:
    """Return the steps of all ranks on the first, and none on the others. Every rank must call it.

    `model` is the reference model, whose weights are overwritten. With `knows_loss`, the loss
    should be DPO's for pairs, and otherwise the cross-entropy that the policy names.
    """
    source = Source(case, seen.encoding, seen.policy)
    whole = gather(steps, case.layout)
    stage = Stage("model_input", [[each.inputs for step in whole for each in step]], source)
    if stage.unreadable:
        return []
    by_pair = case.kind == "preference"
    objective = partial(cross_entropy_terms, loss=seen.policy.loss, ranks=case.layout.dp)
    if by_pair:
        objective = partial(dpo_terms, frozen=copy.deepcopy(model))

    def compared(recorded: RecordedStep, batches: list[list[Document]]) -> Step:
        documents = [document for batch in batches for document in batch]
        errors = logit_errors(model, recorded, documents)
        isolation = Isolation(errors=tuple(zip((d.name for d in documents), errors, strict=True)))
        labelled = tuple(_labelled(batches, case.layout.dp))
        step = Step(tolerance=tolerance, documents=labelled, attention=isolation)
        if not isolation.holds(tolerance) or any(batch.strays.size for batch in stage.batches):
            return replace(step, weights=LEAKS, gradient=LEAKS)
        loss = recorded["loss"]
        if knows_loss and recorded.get("is_evaluation"):
            with torch.no_grad():
                means, due = evaluation_losses(batches, objective, by_pair)
            if due is None or loss is None:
                return replace(step, evaluation=Absent("the evaluation has no loss"))
            evaluation = Evaluation(loss=loss, expected_loss=due, means=tuple(means))
            return replace(step, evaluation=evaluation)
        if not (knows_loss and (terms := objective(batches))):
            return replace(step, weights=_UNKNOWN_LOSS, gradient=_UNKNOWN_LOSS)
        total: Any = sum(term for _, term in terms)
        gradient = compared_gradient(
            applied_gradient(model, recorded),
            gradient_of(model, total),
            lambda: ((name, gradient_of(model, term)) for name, term in terms),
            loss=loss,
            expected_loss=total.item(),
        )
        step = replace(step, gradient=gradient)
        return step if by_pair else with_weights(step, seen.policy.loss)

    traced = iter(stage.batches)
    measured = []
    for recorded, forwards in zip(steps, whole, strict=False):
        batches = [_documents(next(traced), forward.hidden) for forward in forwards]
        if batches and all(weight.isfinite().all() for weight in recorded["before"].values()):
            measured.append(compared(recorded, batches))
    return measured


def _labelled(batches: list[list[Document]], ranks: int) -> Iterator[Labelled]:
    for number, batch in enumerate(batches):
        rank = number * ranks // len(batches)
        for each in batch:
            yield Labelled(each.name, rank, number, each.tokens.numpy(), each.labels.numpy())


def _documents(batch: TracedBatch, hidden: Array) -> list[Document]:
    """Return the batch's documents. Its own labels are taken as given, since other rules judge
    them."""
    hidden = hidden.reshape(batch.tokens.size, -1)
    labels = batch.expected if batch.fields.predicts is None else batch.predicts
    return [
        Document(
            batch.document_name(index),
            torch.tensor(batch.tokens[cells]),
            torch.tensor(labels[cells]),
            hidden[cells],
            images=_images(batch, cells),
        )
        for index, cells in enumerate(batch.documents())
        # Skip a lone EOS that is also the pad id, since it could be any of the batch's.
        if not np.isin(batch.tokens[cells], batch.source.encoding.pad_ids).all()
    ]


def _images(batch: TracedBatch, cells: Array) -> dict[str, Any]:
    """Return the model's inputs for a document's own images, whatever the batch's pixels are."""
    source = batch.source
    tokens = batch.tokens[cells]
    if not source.encoding.images or IMAGE not in tokens:
        return {}
    example = source.sequence_at(batch.origin[cells].max()).example
    images = [list(image) for image in source.images_of(example)]
    inputs = image_inputs(source.encoding.images, torch.tensor(tokens)[None], images)
    if source.encoding.images == "grid":
        grids = [(rows, columns) for _, rows, columns in images]
        positions = image_positions(tokens.tolist(), grids, image_token_id=IMAGE)
        inputs["position_ids"] = torch.tensor(positions)[:, None]
    return inputs
