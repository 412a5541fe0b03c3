"""Rules that compare two runs, which differ in one thing that should not matter."""

from collections import Counter
from dataclasses import replace

from seqcheck.core.fields import TOKENS
from seqcheck.core.options import CONTAINER, EXTRA_KEY, PAD_TOKEN_ID, REUSED
from seqcheck.core.spec import Observes
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules, rule
from seqcheck.rules.violation import Violation, Violations, of_crash
from seqcheck.trace.run import Comparison, Run


def _meaning(run: Run) -> Counter[tuple[bytes, bytes, int]]:
    """Count the documents by their ordinary tokens, which of those are scored, and their labels."""
    documents: Counter[tuple[bytes, bytes, int]] = Counter()
    for batch in run.final.batches:
        ordinary = batch.source.origin(batch.tokens) >= 0
        for cells in batch.documents():
            if (named := cells[ordinary[cells]]).size:
                targets = int(batch.live[cells].sum())
                documents[batch.origin[named].tobytes(), batch.live[named].tobytes(), targets] += 1
    return documents


def _equal_but_for_pad_id(base: Run, variant: Run) -> bool:
    """True if the two runs' arrays differ only in the pad id.

    Such a variant is not traced, since a lone EOS that has the pad id could pass for padding.
    """
    old = base.encoding.pad_ids[0]
    new = variant.encoding.pad_ids[0]
    before, after = (
        [s.arrays for seen in run.observations for s in (*seen.collated, *seen.model_input)]
        for run in (base, variant)
    )
    if len(before) != len(after):
        return False
    for arrays, others in zip(before, after, strict=True):
        for key, array in arrays.items():
            other = others.get(key)
            if other is None or (other.shape, other.dtype.kind) != (array.shape, array.dtype.kind):
                return False
            repadded = key.endswith(TOKENS.keys) and (array == old) & (other == new)
            if not ((array == other) | repadded).all():
                return False
    return True


def _differences(runs: Comparison, change: str) -> Violations:
    """Yield a rule that breaks in the variant alone, or else any difference in meaning."""
    base = runs.base
    variant = runs.variant
    if crash := variant.crash:
        if not crash.refusal:
            yield of_crash(replace(crash, message=f"{change}, it crashes. {crash.message}"))
        return
    rules = [rule for rule in all_rules() if rule.neutral is None and not rule.warning]
    equal = _equal_but_for_pad_id(base, variant)
    if equal:
        rules = [rule for rule in rules if rule.group == "model"]
    found = {id: [v for v in vs if not v.warning] for id, vs in judge(variant, rules).items()}
    suspects = [rule for rule in rules if found.get(rule.id)]
    before = judge(base, suspects)
    for suspect in suspects:
        old = {violation.cause for violation in before.get(suspect.id, ())}
        for violation in found[suspect.id]:
            if violation.cause not in old:
                message = f"{change}, {suspect.id} breaks. {violation.message}"
                yield replace(violation, cause="meaning", message=message)
                return
    if not equal and _meaning(base) != _meaning(variant):
        yield Violation("meaning", f"{change}, other tokens are kept or trained on.")


@rule("pad-id-irrelevant", "tokens", neutral=PAD_TOKEN_ID)
def pad_id_irrelevant(runs: Comparison) -> Violations:
    """Changing the pad id, to EOS too, changes no meaning.

    Many tokenizers pad with their end token. Code that finds padding by its id then masks every
    real end token, and the model never learns to stop.
    """
    pad = runs.variant.case.options[PAD_TOKEN_ID.name]
    yield from _differences(runs, f"With {'EOS' if pad == 'eos' else pad} as the pad id")


@rule("pure", "tokens", neutral=REUSED)
def pure(runs: Comparison) -> Violations:
    """Results do not depend on earlier calls, and inputs are not changed.

    A collator that edits its rows in place corrupts the next epoch. One that reuses a buffer
    overwrites a batch that is still waiting in the loader's queue.
    """
    for observation in runs.variant.observations:
        if observation.side_effect:
            yield _unrepeatable(Violation("side effect", observation.side_effect))
            return
    for violation in _differences(runs, "After other calls"):
        yield violation if runs.variant.crash else _unrepeatable(violation)
    if not runs.variant.crash:
        first, later = (
            [batch.fields.shapes for batch in run.batches] for run in (runs.base, runs.variant)
        )
        if first != later:
            message = f"After other calls, the shapes are {later}, not {first}."
            yield _unrepeatable(Violation("shape", message))


def _unrepeatable(violation: Violation) -> Violation:
    return violation.measuring("repeatability", True, False)


@rule("container-irrelevant", "tokens", neutral=CONTAINER, warning=True)
def container_irrelevant(runs: Comparison) -> Violations:
    """List, NumPy and tensor rows give the same result, or an exception.

    `dataset.with_format` changes what a collator receives, and `+` joins lists but adds arrays.
    """
    if not runs.variant.crash:
        yield from _differences(runs, f"With {runs.variant.case.options[CONTAINER.name]} rows")


@rule(
    "extra-keys-irrelevant", "tokens", neutral=EXTRA_KEY, reads=Observes.BATCHES | Observes.SHARDS
)
def extra_keys_irrelevant(runs: Comparison) -> Violations:
    """An unknown key changes nothing.

    Datasets carry ids, sources and weights beside their tokens. The key given here is
    `example_id`, with one integer for each row.
    """
    yield from _differences(runs, "With an extra key")
