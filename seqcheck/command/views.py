"""The first micro-batch of a job on its own data, as text in spans by what is trained on."""

from collections.abc import Iterator

import numpy as np

from seqcheck.core.data_summary import Role, Span, View
from seqcheck.core.observation import Array
from seqcheck.trace.training import MicroBatch, Training, as_share

_ROWS = 4
_SPANS = 40
_ENDS = 24
"""The most rows and spans that are shown, and the tokens at each end of a span."""


def of_training(training: Training) -> Iterator[View]:
    if training.source or not training.batches or not training.batches[0].seen.is_decoded:
        return
    step = training.steps[0]
    each = step.batches[0]
    weights = each.weights(step.combination) if step.combination.factors else each.own_weights
    for row in range(min(each.batch.rows, _ROWS)):
        spans = tuple(_spans(each, row, weights.reshape(each.seen.tokens.shape)[row]))
        title = f"Step {step.number}, rank {each.seen.rank}, row {row}"
        more = f" (the first {_SPANS} of {len(spans)} spans)" if len(spans) > _SPANS else ""
        yield View(title=title + more, spans=spans[:_SPANS])


def _spans(each: MicroBatch, row: int, weights: Array) -> Iterator[Span]:
    """A token is trained on if the position before it has a gradient."""
    seen = each.seen
    trained = np.append(False, seen.live[row, :-1])
    weights = np.append(0, weights[:-1])
    documents = each.documents.reshape(seen.tokens.shape)[row]
    text = [f" {token}" for token in seen.tokens[row]] if seen.text is None else seen.text[row]
    starts = np.flatnonzero((np.diff(trained) != 0) | (np.diff(documents) != 0)) + 1
    for cells in np.split(np.arange(len(trained)), starts):
        first = cells[0]
        role: Role = "padding" if documents[first] < 0 else "context"
        role = "trained" if trained[first] else role
        ends = 2 if role == "padding" else _ENDS
        parts = [cells] if len(cells) <= 2 * ends else [cells[:ends], cells[-ends:]]
        yield Span(
            role=role,
            tokens=len(cells),
            text=" … ".join("".join(text[cell] for cell in part) for part in parts),
            weight=_range(weights[cells]) if role == "trained" else "",
        )


def _range(weights: Array) -> str:
    known = weights[np.isfinite(weights)]
    if not known.size:
        return "?"
    least, most = np.quantile(known, [0.05, 0.95])
    if most - least <= 0.05 * abs(most):
        return as_share(float(np.median(known)))
    return f"{as_share(known.min())} to {as_share(known.max())}"
