"""The rules that a real batch may break unseen, since it lacks what they read."""

from dataclasses import replace

from seqcheck.rules.rule import all_rules
from seqcheck.trace.untraced import UntracedBatch

ON_TARGETS = (
    "shift-exactly-once", "padding-unsupervised", "no-cross-document-target", "one-terminator",
)  # fmt: skip
"""The rules that a gradient can be judged by. `has-supervision` is left out: in RL, a row with no
advantage rightly has no gradient."""


def batch_rules() -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(issubclass(UntracedBatch, check.evidence) for check in rule.checks)
    ]


def gaps_in(batch: UntracedBatch) -> dict[str, str]:
    """Return the reason for each such rule. A rule with nothing to judge, such as one on packed
    documents in a padded batch, is not among them."""
    gaps: dict[str, str] = {}
    if batch.is_shard:
        why = "the batch may be one rank's CP or SP shard. If it is whole, pass sharded=False"
        gaps |= dict.fromkeys(_would_apply(batch, sharded=False), why)
    if batch.context.attention is None:
        why = "the batch packs documents, and the guard cannot tell how the model attends to them"
        gaps |= dict.fromkeys(_would_apply(batch, attention="sdpa"), why)
    if batch.has_targets and batch.fields.mask is None:
        pad = batch.context.pad_token_id
        if pad is None:
            why = "the model is given no attention_mask, and the guard no pad_token_id"
            gaps |= dict.fromkeys(("padding-unsupervised", "one-terminator"), why)
        elif batch.fields.positions is None and (batch.tokens == pad).any():
            gaps["one-terminator"] = "with no attention_mask, EOS cannot be told from padding"
    return gaps


def _would_apply(batch: UntracedBatch, **known: object) -> list[str]:
    """Return the rules that apply only once the batch's context has the `known` values."""
    other = UntracedBatch(batch.fields, replace(batch.context, **known))  # type: ignore[arg-type]
    applied = _applying(batch)
    return [rule for rule in _applying(other) if rule not in applied]


def _applying(batch: UntracedBatch) -> list[str]:
    return [
        rule.id
        for rule in all_rules()
        if any(isinstance(batch, check.evidence) and check.when(batch) for check in rule.checks)
    ]
