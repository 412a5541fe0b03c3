"""Measures of each optimizer step, against each of its documents run alone.

`steps` holds that comparison. Megatron's recipe records it, and `compared_steps` makes it from what
a trainer's recipe records.
"""

import copy
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np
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

Compared = Iterable[dict[str, Any]]


def compared_steps(
    ranks: list[Record], groups: list[list[int]], documents: list[Any], objective: str | None
) -> Iterator[dict[str, Any]]:
    """Yield each step's `logit_errors`, and given an `objective`, its due loss and gradient.

    `groups` lists, for each DP rank, the ranks that share its micro-batches. `documents` holds each
    document's tokens, and the id that each token predicts. Documents are found by their ids, since
    another release may batch them in another order.
    """
    model = ranks[0].reference_model
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    terms_of: Any = partial(cross_entropy_terms, loss=str(objective), ranks=len(groups))
    if objective == "dpo":
        terms_of = partial(dpo_terms, frozen=copy.deepcopy(model))
    # Ids rise through the dataset, so a document is known by its largest.
    known = {max(ids): (torch.tensor(ids), torch.tensor(labels)) for ids, labels in documents}
    times = Counter(token for ids, _ in documents for token in ids)
    for by_rank in zip(*(rank.steps for rank in ranks), strict=False):
        step = by_rank[0]
        model.load_state_dict(step["before"], strict=False)
        batches = []
        errors = []
        for group in groups:
            for shards in zip(*(by_rank[rank]["forwards"] for rank in group), strict=True):
                ids = torch.cat([s["inputs"]["input_ids"] for s in shards], 1).flatten().tolist()
                states = torch.cat([shard["hidden"] for shard in shards], 1).flatten(0, 1)
                batches.append([Document("", *known[token]) for token in ids if token in known])
                alone: dict[int, Any] = {}
                for document in batches[-1]:
                    hidden, document.loss = run_alone(model, document)
                    alone.update(zip(document.tokens.tolist(), hidden, strict=True))
                for token, state in zip(ids, states, strict=True):
                    if times[token] == 1 and token in alone:
                        errors.append(head(state - alone[token]).abs().detach().numpy())
        compared = {"logit_errors": errors, "loss": step["loss"]}
        if objective and step.get("is_evaluation"):
            with torch.no_grad():
                _, due = evaluation_losses(batches, terms_of, objective == "dpo")
            compared["expected_loss"] = due
        elif objective and (terms := terms_of(batches)):
            total: Any = sum(term for _, term in terms)
            compared["expected_loss"] = total.item()
            compared["expected"] = gradient_of(model, total)
            compared["found"] = applied_gradient(model, step)
        yield compared


def logit_error(steps: Compared) -> list[float]:
    """Return the largest logit difference in each step."""
    return [float(np.concatenate([[0], *step["logit_errors"]]).max()) for step in steps]


def gradient_error(steps: Compared) -> list[float]:
    """Return each step's distance from the due gradient, as a share of that gradient."""
    return [gradient_distance(step["found"], step["expected"]) for step in steps if "found" in step]


def loss_error(steps: Compared) -> list[float]:
    """Return each logged loss's distance from the due loss, as a share of the due loss."""
    losses: list[Any] = [(step["loss"], step.get("expected_loss")) for step in steps]
    # Old releases of transformers log four decimals, so a small loss is known less well.
    return [abs(loss - due) / max(due, 0.2) for loss, due in losses if None not in (loss, due)]


def evaluation_error(steps: Compared) -> list[float]:
    return loss_error(steps)


def metric_count(ranks: list[Record], token: int) -> list[int]:
    """Return how often the token is among the labels that `compute_metrics` is given."""
    return [(ranks[0].metric_labels or []).count(token)]


def split_error(ranks: list[Record], accumulated: list[Record]) -> list[float]:
    """Return the distance between the two runs' first gradients, as a share of one of them."""
    model = ranks[0].reference_model  # Megatron's recipe has none, and records the gradient.
    one, other = (
        applied_gradient(model, run[0].steps[0]) if model else run[0].steps[0]["found"]
        for run in (ranks, accumulated)
    )
    return [gradient_distance(other, one)]


def probed_logit_error(ranks: list[Record]) -> list[float]:
    """Return each document's largest distance from the logits that it has alone."""
    return [max(errors) for errors in ranks[0].probe["errors"]]


def probed_gradient_error(ranks: list[Record]) -> list[float]:
    return [ranks[0].probe["gradient_error"]]
