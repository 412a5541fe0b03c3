"""Finds the rules that cannot be applied to a real batch, since it lacks what they read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from seqcheck.rules.rule import all_rules
from seqcheck.trace.untraced import UntracedBatch

ON_TARGETS = (
    "shift-exactly-once", "padding-unsupervised", "no-cross-document-target", "one-terminator",
)  # fmt: skip
"""The rules that a gradient can be judged by. `has-supervision` is left out: in RL, a row with no
advantage rightly has no gradient."""
Gap = tuple[Sequence[str], str]
"""Rules that cannot be applied, and the reason."""


def batch_rules() -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(issubclass(UntracedBatch, check.evidence) for check in rule.checks)
    ]


def gaps_in(batch: UntracedBatch) -> Iterator[Gap]:
    """Yield the batch's gaps.

    A rule with nothing to judge, such as one on packed documents in a padded batch, is in none.
    """
    if batch.has_targets and batch.fields.mask is None:
        pad = batch.context.pad_token_id
        if pad is None:
            why = "the model is given no attention_mask, and the guard no pad_token_id"
            yield ["padding-unsupervised", "one-terminator"], why
        elif batch.fields.positions is None and (batch.tokens == pad).any():
            yield ["one-terminator"], "with no attention_mask, EOS cannot be told from padding"
    if batch.context.attention is None:
        why = "the batch packs documents, and the guard cannot tell how the model attends to them"
        yield _would_apply(batch, attention="sdpa"), why
    if batch.is_shard:
        why = "the batch may be one rank's CP or SP shard. If it is whole, pass sharded=False"
        yield _would_apply(batch, sharded=False), why


def _would_apply(batch: UntracedBatch, **known: Any) -> list[str]:
    """Return the rules that apply only once the batch's context has the `known` values."""
    other = UntracedBatch(batch.fields, replace(batch.context, **known))
    applied = _applying(batch)
    return [rule for rule in _applying(other) if rule not in applied]


def _applying(batch: UntracedBatch) -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(isinstance(batch, check.evidence) and check.when(batch) for check in rule.checks)
    ]
