"""Turns the optimizer steps that a recipe recorded into the `Step`s that the model rules read."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from seqcheck.core.fields import BY_KEY
from seqcheck.core.observation import Array, Snapshot
from seqcheck.core.step import Absent, Evaluation, Gradient, Isolation, Labelled, Step, Tolerance
from seqcheck.exact import documents_alone
from seqcheck.exact.documents_alone import Document, Objective
from seqcheck.exact.gathering import GatheredForward, gather
from seqcheck.exact.gradients import LEAKS, compared_gradient, with_weights
from seqcheck.reference.images import image_positions
from seqcheck.tiny.vision import image_inputs
from seqcheck.trace.source import Source
from seqcheck.trace.stage import Stage
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.vocabulary import IMAGE

_UNKNOWN_LOSS = Absent("seqcheck has no formula for its loss, or the loss is undefined")


def measure(
    steps: list[dict[str, Any]],
    source: Source,
    model: Any,
    objective: Objective | None,
    tolerance: Tolerance,
) -> Iterator[Step]:
    """Every rank calls this, and the first gets the steps of all. `steps` are as `run_trainer`
    records them. `model` is the reference model, whose weights are overwritten."""
    own = [[_forward(**forward) for forward in step["forwards"]] for step in steps]
    whole = gather(own, source.case.layout)
    inputs = [forward.inputs for forwards in whole for forward in forwards]
    stage = Stage("model_input", [inputs], source)
    if stage.unreadable:
        return
    traced = iter(stage.batches)
    for recorded, forwards in zip(steps, whole, strict=False):
        batches = [_documents(next(traced), forward) for forward in forwards]
        if not batches or not all(w.isfinite().all() for w in recorded["before"].values()):
            continue
        documents = [document for batch in batches for document in batch]
        errors = documents_alone.logit_errors(model, recorded, documents)
        named = zip((document.name for document in documents), errors, strict=True)
        isolation = Isolation(errors=tuple(named))
        labelled = tuple(_labelled(batches, source.case.layout.dp))
        step = Step(tolerance=tolerance, documents=labelled, attention=isolation)
        if not isolation.holds(tolerance) or any(batch.strays.size for batch in stage.batches):
            yield replace(step, weights=LEAKS, gradient=LEAKS)
        elif objective and recorded.get("is_evaluation"):
            yield _with_evaluation(step, batches, objective, source, recorded["loss"])
        elif terms := objective and objective(batches):
            step = replace(step, gradient=_gradient(terms, model, recorded))
            yield with_weights(step, source.policy.loss) if source.case.kind == "sft" else step
        else:
            yield replace(step, weights=_UNKNOWN_LOSS, gradient=_UNKNOWN_LOSS)


def _labelled(batches: list[list[Document]], ranks: int) -> Iterator[Labelled]:
    for number, batch in enumerate(batches):
        rank = number * ranks // len(batches)
        for each in batch:
            yield Labelled(each.name, rank, number, each.tokens.numpy(), each.targets.numpy())


def _with_evaluation(
    step: Step, batches: list[list[Document]], objective: Objective, source: Source, loss: Any
) -> Step:
    by_pair = source.case.kind == "preference"
    with torch.no_grad():
        means, due = documents_alone.evaluation_losses(batches, objective, by_pair)
    if due is None or loss is None:
        return replace(step, evaluation=Absent("the evaluation has no loss"))
    return replace(step, evaluation=Evaluation(loss=loss, expected_loss=due, means=tuple(means)))


def _forward(inputs: dict[str, Any], hidden: Any) -> GatheredForward:
    known = {key: value for key, value in inputs.items() if key in BY_KEY}
    return GatheredForward(Snapshot.of(known), np.asarray(hidden))


def _documents(batch: TracedBatch, forward: GatheredForward) -> list[Document]:
    """Where the batch says what is predicted, that is taken as given: other rules judge it."""
    hidden = forward.hidden.reshape(batch.tokens.size, -1)
    targets = batch.expected if batch.fields.predicts is None else batch.predicts
    return [
        Document(
            batch.document_name(index),
            torch.tensor(batch.tokens[cells]),
            torch.tensor(targets[cells]),
            hidden[cells],
            images=_images(batch, cells),
        )
        for index, cells in enumerate(batch.documents())
        # A lone end token that is also the pad id could be any of the batch's end tokens.
        if not np.isin(batch.tokens[cells], batch.source.encoding.pad_ids).all()
    ]


def _images(batch: TracedBatch, cells: Array) -> dict[str, Any]:
    """A document's own images, whatever the batch's pixels are, and the reference's positions."""
    source, tokens = batch.source, batch.tokens[cells]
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


def _gradient(terms: list[tuple[str, Any]], model: Any, recorded: dict[str, Any]) -> Gradient:
    total: Any = sum(term for _, term in terms)
    return compared_gradient(
        documents_alone.applied_gradient(model, recorded),
        documents_alone.gradient_of(model, total),
        lambda: ((name, documents_alone.gradient_of(model, term)) for name, term in terms),
        loss=recorded["loss"],
        expected_loss=float(total.detach()),
    )
