"""Reads each token's weight off the gradient at a forward pass's last hidden states."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from seqcheck.core.rollouts import ScoredRow
from seqcheck.observer.decoding import UNKNOWN, Head, decode
from seqcheck.tiny.models import tiny_model

Reader = Callable[[dict[str, Any], int], dict[str, Any]]
"""Of one row of a pass, the `weights` and `targets` at the places that predict."""
_OFFSETS = (0, -1, 1)
_FITS = 0.02


def scored_rows(ranks: list[dict[str, Any]], read: Reader) -> Iterator[ScoredRow]:
    """DDP takes the mean of the ranks' gradients, and nothing else scales them after this point."""
    batches: dict[int, int] = {}
    for rank, recorded in enumerate(ranks):
        for seen in recorded["passes"]:
            batches[seen["step"]] = batch = batches.get(seen["step"], -1) + 1
            for row, tokens in enumerate(seen["tokens"].numpy()):
                # What a place predicts is the next token, and the last place's goes round.
                found = {name: np.roll(values, 1) for name, values in read(seen, row).items()}
                found["weights"] /= len(ranks)
                place = {"step": seen["step"], "batch": batch, "rank": rank}
                yield ScoredRow(
                    tokens=tokens, visible=seen["mask"][row].numpy() > 0, **found, **place
                )


def of_policy_gradient(temperature: float) -> Reader:
    head = Head(tiny_model().lm_head.weight.detach(), scale=1 / temperature)

    def read(seen: dict[str, Any], row: int) -> dict[str, Any]:
        hidden, gradient, tokens = (seen[key][row] for key in ("hidden", "gradient", "tokens"))
        live = gradient.ne(0).any(-1).numpy()
        weights, targets = np.zeros(len(live)), np.full(len(live), UNKNOWN)
        if live.any():
            found = decode(head, hidden[live], gradient[live], tokens.roll(-1)[live])
            weights[live], targets[live] = found.weights.numpy(), found.labels.numpy()
        return {"weights": weights, "targets": targets}

    return read


def of_distillation(teacher: Any, beta: float) -> Reader:
    """Each place's gradient is held against that of its own divergence from the teacher, who is
    run on the row alone."""
    head = tiny_model().lm_head.weight.detach()

    def read(seen: dict[str, Any], row: int) -> dict[str, Any]:
        gradient, shown = seen["gradient"][row], seen["mask"][row] > 0
        taught = torch.zeros(len(shown), len(head))
        with torch.no_grad():
            taught[shown] = teacher(seen["tokens"][row][shown][None]).logits[0]
        size = gradient.norm(dim=-1)
        weights, offsets = size.clone(), torch.where(size > 0, math.nan, 0)
        for offset in _OFFSETS:
            hidden = seen["hidden"][row].clone().requires_grad_()
            loss = divergence(hidden @ head.T, taught.roll(-offset, 0), beta)
            (unit,) = torch.autograd.grad(loss, hidden)
            fitted = (gradient * unit).sum(-1) / unit.square().sum(-1).clamp(min=1e-30)
            fits = offsets.isnan() & (
                (gradient - fitted[:, None] * unit).norm(dim=-1) < _FITS * size
            )
            weights[fits], offsets[fits] = fitted[fits], offset
            if not offsets.isnan().any():
                break
        unknown = np.full(len(shown), UNKNOWN)
        return {"weights": weights.numpy(), "targets": unknown, "teacher_offsets": offsets.numpy()}

    return read


def divergence(student: Any, teacher: Any, beta: float) -> Any:
    """The generalised Jensen-Shannon divergence, summed over places. At 0 and at 1 it is taken to
    be the forward and the reverse KL, as in the GKD paper."""
    ours, theirs = student.log_softmax(-1), teacher.log_softmax(-1)

    def kl(one: Any, other: Any) -> Any:
        return (one.exp() * (one - other)).sum()

    if beta in (0, 1):
        return kl(ours, theirs) if beta else kl(theirs, ours)
    mixture = torch.logaddexp(theirs + math.log(beta), ours + math.log(1 - beta))
    return beta * kl(theirs, mixture) + (1 - beta) * kl(ours, mixture)
