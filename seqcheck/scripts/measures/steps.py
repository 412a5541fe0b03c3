"""Measures of each optimizer step, against each of its documents run alone.

Documents are found by their token ids, since another release may batch them in another order.
`groups` lists the ranks that share one micro-batch, for each DP rank.
"""

import copy
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from seqcheck.exact.documents_alone import (
    Document,
    applied_gradient,
    cross_entropy_terms,
    dpo_terms,
    evaluation_losses,
    gradient_of,
    run_alone,
)
from seqcheck.exact.gradients import gradient_distance
from seqcheck.targets.recipe import Record

Documents = list[tuple[list[int], list[int]]]
"""The tokens of each, and the id that each token predicts."""
Groups = list[list[int]]


def replayed_steps(ranks: list[Record], groups: Groups, documents: Documents) -> Iterator[Any]:
    """Each step, with the reference model at its weights, and each micro-batch's documents."""
    model = ranks[0].reference_model
    # Ids rise through the dataset, so a document is known by its largest.
    known = {max(ids): (torch.tensor(ids), torch.tensor(targets)) for ids, targets in documents}
    for steps in zip(*(rank.steps for rank in ranks), strict=False):
        model.load_state_dict(steps[0]["before"], strict=False)
        batches = []
        for group in groups:
            for shards in zip(*(steps[rank]["forwards"] for rank in group), strict=True):
                ids = torch.cat([shard["inputs"]["input_ids"] for shard in shards], 1).flatten()
                batches.append([Document("", *known[t]) for t in ids.tolist() if t in known])
        yield steps, model, batches


def logit_error(ranks: list[Record], groups: Groups, documents: Documents) -> list[float]:
    """For each step, the largest logit difference at a token whose id no other place has."""
    times, errors = Counter(token for ids, _ in documents for token in ids), []
    for steps, model, batches in replayed_steps(ranks, groups, documents):
        head = model.score if hasattr(model, "score") else model.get_output_embeddings()
        alone: dict[int, Any] = {}
        worst = 0.0
        for document in (document for batch in batches for document in batch):
            states = run_alone(model, document)[0]
            alone |= dict(zip(document.tokens.tolist(), states, strict=True))
        for forward in (forward for step in steps for forward in step["forwards"]):
            ids, states = forward["inputs"]["input_ids"].flatten(), forward["hidden"].flatten(0, 1)
            for token, state in zip(ids.tolist(), states, strict=True):
                if times[token] == 1 and token in alone:
                    worst = max(head(state - alone[token]).abs().max().item(), worst)
        errors.append(worst)
    return errors


def due_losses(
    ranks: list[Record], groups: Groups, documents: Documents, objective: str
) -> Iterator[Any]:
    """Each step, the reference model, and the loss of the step's documents run alone."""
    frozen = copy.deepcopy(ranks[0].reference_model)
    for steps, model, batches in replayed_steps(ranks, groups, documents):
        for document in (document for batch in batches for document in batch):
            document.loss = run_alone(model, document)[1]
        if objective == "dpo":
            terms = dpo_terms(batches, frozen)
        else:
            terms = cross_entropy_terms(batches, objective, len(groups))
        if terms:
            yield steps[0], model, sum(term for _, term in terms)


def gradient_error(
    ranks: list[Record], groups: Groups, documents: Documents, objective: str
) -> list[float]:
    """For each step, the distance from the due gradient, as a share of that gradient."""
    errors = []
    for step, model, loss in due_losses(ranks, groups, documents, objective):
        due = gradient_of(model, loss)
        errors.append(gradient_distance(applied_gradient(model, step), due))
    return errors


def loss_error(
    ranks: list[Record], groups: Groups, documents: Documents, objective: str
) -> list[float]:
    """For each step, the distance of the logged loss from the due one, as a share of that."""
    steps = due_losses(ranks, groups, documents, objective)
    losses = [(step["loss"], due.item()) for step, _, due in steps if step["loss"] is not None]
    # Old releases of transformers log four decimals, so a small loss is known less well.
    return [abs(logged - due) / max(due, 0.2) for logged, due in losses]


def evaluation_error(
    ranks: list[Record], groups: Groups, documents: Documents, objective: str
) -> list[float]:
    """The distance of the evaluation loss from that of each example once, as a share of that."""
    frozen, errors = copy.deepcopy(ranks[0].reference_model), []
    terms: Any = partial(dpo_terms, frozen=frozen) if objective == "dpo" else cross_entropy_terms
    for steps, model, batches in replayed_steps(ranks, groups, documents):
        with torch.no_grad():
            for document in (document for batch in batches for document in batch):
                document.loss = run_alone(model, document)[1]
            _, due = evaluation_losses(batches, terms, objective == "dpo")
        errors.append(abs(steps[0]["loss"] - due) / max(due, 0.2))
    return errors


def metric_count(ranks: list[Record], token: int) -> list[int]:
    """How often the labels that `compute_metrics` is given hold the token."""
    return [(ranks[0].metric_labels or []).count(token)]


def split_error(ranks: list[Record], accumulated: list[Record]) -> list[float]:
    """The distance between the first steps' gradients, as a share of one of them."""
    model = ranks[0].reference_model
    one, other = (applied_gradient(model, run[0].steps[0]) for run in (ranks, accumulated))
    return [gradient_distance(other, one)]


def probed_logit_error(ranks: list[Record]) -> list[float]:
    """For each document, its largest distance from the logits that it has alone."""
    return [max(errors) for errors in ranks[0].probe["errors"]]


def probed_gradient_error(ranks: list[Record]) -> list[float]:
    return [ranks[0].probe["gradient_error"]]
