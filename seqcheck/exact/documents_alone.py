"""Runs each document of a step alone, to get the logits, loss and gradient that it should have.

Everything here is plain, so `seqcheck script` can paste it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import functional

from seqcheck.core.loss import due_weights
from seqcheck.exact.gathering import RecordedStep
from seqcheck.exact.gradients import DPO_BETA, LEARNING_RATE
from seqcheck.tiny.models import backbone_of


@dataclass
class Document:
    name: str
    tokens: Any
    labels: Any
    """The token that each position predicts, or a negative number."""
    batched_hidden: Any = None
    """Its last hidden states in the trainer's batch."""
    loss: Any = None
    """Its summed cross-entropy when run alone. `logit_errors` fills this in."""
    images: Any = None
    """The model's other inputs, if the document has images."""

    @property
    def count(self) -> int:
        return int((self.labels >= 0).sum())


LossTerms = list[tuple[str, Any]] | None
"""Each example's term in a step's loss, or None where the loss is undefined."""
Objective = Callable[[list[list[Document]]], LossTerms]
"""Returns the terms of a step's loss, given the documents of each of its micro-batches."""


def run_alone(model: Any, document: Document) -> tuple[Any, Any]:
    """Return the document's last hidden states, and for a causal model its summed cross-entropy."""
    given = {"input_ids": document.tokens[None], "use_cache": False, **(document.images or {})}
    if hasattr(model, "score"):
        return backbone_of(model)(**given)[0][0], None
    # The whole model runs, since some architectures scale or cap what the head returns.
    hidden: list[Any] = []
    with backbone_of(model).register_forward_hook(lambda *call: hidden.append(call[-1][0][0])):
        logits = model(**given).logits[0]
    smoothing = getattr(model, "label_smoothing", 0.0)
    loss = functional.cross_entropy(
        logits, document.labels, reduction="sum", label_smoothing=smoothing
    )
    return hidden[0], loss


def logit_errors(model: Any, step: RecordedStep, documents: Sequence[Document]) -> list[Any]:
    """Return each document's largest logit difference at each token. `model` is the reference
    model, and is given the weights from before the step."""
    model.load_state_dict(step["before"], strict=False)  # Tied weights are listed once.
    head = model.score if hasattr(model, "score") else model.get_output_embeddings()
    errors = []
    for document in documents:
        hidden, document.loss = run_alone(model, document)
        with torch.no_grad():
            difference = head(hidden - torch.as_tensor(document.batched_hidden))
        errors.append(difference.abs().amax(dim=-1).numpy())
    return errors


def cross_entropy_terms(
    batches: list[list[Document]], loss: str = "token_mean", ranks: int = 1
) -> LossTerms:
    """Return each document's term in the loss. Each rank's micro-batches come together."""
    per_rank = max(len(batches) // ranks, 1)
    counted = [(at, each) for at, batch in enumerate(batches) for each in batch if each.count]
    examples = [(at // per_rank, at, document.count) for at, document in counted]
    # The mean of a rank or a micro-batch that has no label is undefined.
    size = {"rank_mean": per_rank, "batch_mean": 1}.get(loss, len(batches))
    if not batches or len({at // size for at, _ in counted}) < len(batches) // size:
        return None
    weights = due_weights(examples, loss)
    return [(each.name, each.loss * w) for (_, each), w in zip(counted, weights, strict=True)]


def dpo_terms(batches: list[list[Document]], frozen: Any) -> LossTerms:
    """Return each pair's term in the sigmoid DPO loss: a mean over each micro-batch's pairs, then
    over the micro-batches. A micro-batch has its chosen sides first."""
    terms = []
    for batch in batches:
        pairs, odd = divmod(len(batch), 2)
        if odd or not pairs:
            return None
        with torch.no_grad():
            baseline = [run_alone(frozen, document)[1] for document in batch]
        gains = [before - document.loss for before, document in zip(baseline, batch, strict=True)]
        for index in range(pairs):
            loss = -functional.logsigmoid(DPO_BETA * (gains[index] - gains[pairs + index]))
            name = batch[index].name.removeprefix("the chosen side of ")
            terms.append((name, loss / pairs / len(batches)))
    return terms


def evaluation_losses(batches: list[list[Document]], objective: Objective, by_pair: bool) -> Any:
    """Return each batch's own loss or None, and the loss with each example counted once."""
    means = []
    losses = {}
    sizes = {}
    for batch in batches:
        terms = objective([batch]) or []
        means.append(float(sum(term for _, term in terms)) if terms else None)
        counted = batch[: len(batch) // 2] if by_pair else [each for each in batch if each.count]
        weights = [1 if by_pair else each.count for each in counted]
        for document, weight, (_, term) in zip(counted, weights, terms, strict=False):
            example = (document.name, *document.tokens.tolist())
            losses[example] = float(term) * sum(weights)
            sizes[example] = weight
    return means, sum(losses.values()) / sum(sizes.values()) if sizes else None


def gradient_of(model: Any, loss: Any) -> Any:
    """Return the gradient of the loss as one flat array."""
    weights = list(model.parameters())
    return as_vector(torch.autograd.grad(loss, weights, retain_graph=True, materialize_grads=True))


def applied_gradient(model: Any, step: RecordedStep) -> Any:
    """Return the gradient that the trainer's step applied, which is 0 if it made no update."""
    before, after = (
        as_vector([weights[name] for name, _ in model.named_parameters()])
        for weights in (step["before"], step["after"] or step["before"])
    )
    return (before - after) / LEARNING_RATE


def as_vector(tensors: Sequence[Any]) -> Any:
    return torch.cat([tensor.flatten() for tensor in tensors]).double().numpy()
