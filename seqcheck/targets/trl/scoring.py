"""Reads each token's weight off the gradient at a forward pass's last hidden states."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from seqcheck.core.rollouts import ScoredRow
from seqcheck.observer.decoding import UNKNOWN, Head, decode
from seqcheck.targets.trl.sampling import GradientPass, RankRollouts
from seqcheck.tiny.models import tiny_model

Reader = Callable[[GradientPass, int], dict[str, Any]]
"""Returns fields of `ScoredRow` for one row of a pass, each at the position that predicts."""
_OFFSETS = (0, -1, 1)
_FITS = 0.02


def scored_rows(ranks: list[RankRollouts], read: Reader) -> Iterator[ScoredRow]:
    """Yield each trained row with its tokens' weights in the step's loss.

    Every engine is taken to average the ranks' gradients, and to scale them in no other way after
    the backward pass has reached the hidden states.
    """
    batches: dict[int, int] = {}
    for rank, recorded in enumerate(ranks):
        for seen in recorded.passes:
            batches[seen.step] = batch = batches.get(seen.step, -1) + 1
            for row, tokens in enumerate(seen.tokens.numpy()):
                # Move each value to the token that is predicted. The last position's wraps round.
                found: dict[str, Any] = {
                    name: np.roll(values, 1) for name, values in read(seen, row).items()
                }
                found["weights"] /= len(ranks)
                yield ScoredRow(
                    tokens=tokens,
                    visible=seen.mask[row].numpy() > 0,
                    step=seen.step,
                    batch=batch,
                    rank=rank,
                    **found,
                )


def of_policy_gradient(temperature: float) -> Reader:
    """Return a reader that decodes each position's label and weight from its gradient."""
    head = Head(tiny_model().lm_head.weight.detach(), scale=1 / temperature)

    def read(seen: GradientPass, row: int) -> dict[str, Any]:
        gradient = seen.gradient[row]
        live = gradient.ne(0).any(-1).numpy()
        weights = np.zeros(len(live))
        labels = np.full(len(live), UNKNOWN)
        if live.any():
            found = decode(
                head, seen.hidden[row][live], gradient[live], seen.tokens[row].roll(-1)[live]
            )
            weights[live] = found.weights.numpy()
            labels[live] = found.labels.numpy()
        return {"weights": weights, "targets": labels}

    return read


def of_distillation(teacher: Any, beta: float) -> Reader:
    """Return a reader that fits each position's gradient to the gradient of its divergence from
    the teacher, at the same position or one beside it. The teacher is run on the row alone."""
    head = tiny_model().lm_head.weight.detach()

    def read(seen: GradientPass, row: int) -> dict[str, Any]:
        gradient = seen.gradient[row]
        shown = seen.mask[row] > 0
        taught = torch.zeros(len(shown), len(head))
        with torch.no_grad():
            taught[shown] = teacher(seen.tokens[row][shown][None]).logits[0]
        size = gradient.norm(dim=-1)
        weights = size.clone()
        offsets = torch.where(size > 0, math.nan, 0)
        for offset in _OFFSETS:
            hidden = seen.hidden[row].clone().requires_grad_()
            loss = divergence(hidden @ head.T, taught.roll(-offset, 0), beta)
            (unit,) = torch.autograd.grad(loss, hidden)
            fitted = (gradient * unit).sum(-1) / unit.square().sum(-1).clamp(min=1e-30)
            fits = offsets.isnan() & (
                (gradient - fitted[:, None] * unit).norm(dim=-1) < _FITS * size
            )
            weights[fits] = fitted[fits]
            offsets[fits] = offset
            if not offsets.isnan().any():
                break
        unknown = np.full(len(shown), UNKNOWN)
        return {"weights": weights.numpy(), "targets": unknown, "teacher_offsets": offsets.numpy()}

    return read


def divergence(student: Any, teacher: Any, beta: float) -> Any:
    """Return the generalised Jensen-Shannon divergence, summed over positions. A beta of 0 gives
    the forward KL and a beta of 1 the reverse KL, as in the GKD paper."""
    ours = student.log_softmax(-1)
    theirs = teacher.log_softmax(-1)

    def kl(one: Any, other: Any) -> Any:
        return (one.exp() * (one - other)).sum()

    if beta in (0, 1):
        return kl(ours, theirs) if beta else kl(theirs, ours)
    mixture = torch.logaddexp(theirs + math.log(beta), ours + math.log(1 - beta))
    return beta * kl(theirs, mixture) + (1 - beta) * kl(ours, mixture)
