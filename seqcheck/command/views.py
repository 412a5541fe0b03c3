"""The first micro-batch of a job on its own data, as text in spans by what is trained on."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.data_summary import Role, Span, View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.fields import IGNORE
from seqcheck.core.observation import Array
from seqcheck.report.spans import span_of, texts_of
from seqcheck.trace.training import MicroBatch, Training, as_share

_ROWS = 4
"""The most rows that are shown."""
_SPANS = 40
"""The most spans that are shown of a row."""


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    try:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    except Exception as error:
        said = " ".join(str(error).split())[:300]
        raise CannotCheck(f"Cannot load the tokenizer {name}. {said}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CannotCheck(f"The tokenizer {name} is no fast one. Name one with a tokenizer.json.")
    return tokenizer


def of_training(training: Training, tokenizer: Any = None) -> Iterator[View]:
    """Without a `tokenizer`, the text is that which the job's process gave, or else the ids."""
    if training.source or training.named or not training.batches:
        return
    step = training.steps[0]
    each = step.batches[0]
    if not each.seen.is_decoded:
        return
    weights = each.weights(step.combination) if step.combination.factors else each.own_weights
    for row in range(min(each.batch.rows, _ROWS)):
        spans = tuple(_spans(each, row, weights.reshape(each.seen.tokens.shape)[row], tokenizer))
        title = f"Step {step.number}, rank {each.seen.rank}, row {row}"
        more = f" (the first {_SPANS} of {len(spans)} spans)" if len(spans) > _SPANS else ""
        yield View(title=title + more, spans=spans[:_SPANS])


def _spans(each: MicroBatch, row: int, weights: Array, tokenizer: Any) -> Iterator[Span]:
    """Yield the spans of a row. A token is trained on if the position before it has a gradient."""
    seen = each.seen
    tokens = seen.tokens[row].tolist()
    if tokenizer:
        text = texts_of(tokenizer, tokens)
    else:
        text = [f" {token}" for token in tokens] if seen.text is None else list(seen.text[row])
    spelt = dict(zip(tokens, text, strict=True))

    def name(token: int) -> str:
        return tokenizer.decode([token]) if tokenizer else spelt.get(token) or f" {token}"

    labels = np.append(IGNORE, seen.targets[row])
    documents = each.documents.reshape(seen.tokens.shape)[row]
    documents = np.where(_trailing_padding(seen.tokens[row], labels[:-1]), -1, documents)
    if labels[-1] >= 0:  # The row's last label is no input.
        tokens.append(labels[-1])
        text.append(name(labels[-1]))
        documents = np.append(documents, documents[-1])
    labels = labels[: len(tokens)]
    trained = labels != IGNORE
    is_other = (labels >= 0) & (labels != tokens)
    weights = np.append(0, weights)
    breaks = (np.diff(trained) != 0) | (np.diff(documents) != 0) | is_other[1:] | is_other[:-1]
    for cells in np.split(np.arange(len(tokens)), np.flatnonzero(breaks) + 1):
        first = cells[0]
        role: Role = "padding" if documents[first] < 0 else "context"
        span = span_of(
            "trained" if trained[first] else role,
            cells,
            lambda part: "".join(text[c] for c in part),
        )
        if trained[first]:
            target = name(labels[first]) if is_other[first] else None
            span = replace(span, weight=_range(weights[cells]), target=target)
        yield span


def _trailing_padding(tokens: Array, labels: Array) -> Array:
    """Return the cells of a run of one untrained token that ends the row, masked or not."""
    is_idle = (tokens == tokens[-1]) & (labels == IGNORE)
    trailing = np.logical_and.accumulate(is_idle[::-1])[::-1]
    return np.asarray(trailing & (trailing.sum() > 1))


def _range(weights: Array) -> str:
    known = weights[np.isfinite(weights)]
    if not known.size:
        return "?"
    least, most = np.quantile(known, [0.05, 0.95])
    if most - least <= 0.05 * abs(most):
        return as_share(float(np.median(known)))
    return f"{as_share(known.min())} to {as_share(known.max())}"
