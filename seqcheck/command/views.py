"""The first micro-batch of a job on its own data, as text in spans by what is trained on."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seqcheck.core.data_summary import Role, Span, View
from seqcheck.core.observation import Array
from seqcheck.report.spans import span_of
from seqcheck.trace.training import MicroBatch, Training, as_share

_ROWS = 4
"""The most rows that are shown."""
_SPANS = 40
"""The most spans that are shown of a row."""


def of_training(training: Training) -> Iterator[View]:
    if (
        training.source
        or training.named
        or not training.batches
        or not training.batches[0].seen.is_decoded
    ):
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
    """Yield the spans of a row. A token is trained on if the position before it has a gradient."""
    seen = each.seen
    trained = np.append(False, seen.live[row, :-1])
    weights = np.append(0, weights[:-1])
    documents = each.documents.reshape(seen.tokens.shape)[row]
    text = [f" {token}" for token in seen.tokens[row]] if seen.text is None else seen.text[row]
    starts = np.flatnonzero((np.diff(trained) != 0) | (np.diff(documents) != 0)) + 1
    for cells in np.split(np.arange(len(trained)), starts):
        first = cells[0]
        role: Role = (
            "trained" if trained[first] else "padding" if documents[first] < 0 else "context"
        )
        span = span_of(role, cells, lambda part: "".join(text[cell] for cell in part))
        yield replace(span, weight=_range(weights[cells])) if trained[first] else span


def _range(weights: Array) -> str:
    known = weights[np.isfinite(weights)]
    if not known.size:
        return "?"
    least, most = np.quantile(known, [0.05, 0.95])
    if most - least <= 0.05 * abs(most):
        return as_share(float(np.median(known)))
    return f"{as_share(known.min())} to {as_share(known.max())}"
