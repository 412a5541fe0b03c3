"""More of `documents-isolated`: in a running job, which positions move when tokens are changed."""

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.step import Step
from seqcheck.rules.boundaries_consistent import run_together_hint
from seqcheck.rules.documents_isolated import documents_isolated
from seqcheck.rules.violation import Violation, Violations, at, first, in_records
from seqcheck.trace.dataset import Deliveries
from seqcheck.trace.passes import Probe
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.trained import sequences_in
from seqcheck.trace.training import MicroBatch, ObservedStep, Training
from seqcheck.trace.vocabulary import EOS

_MOST_ROLES = 4


def _tolerance(each: MicroBatch) -> float:
    """Return how far rounding may move a hidden state, as a share of its norm.

    FP8 scales a tensor by its largest element, so any token changes the rounding of all.
    """
    return 0.5 if each.seen.has_fp8 else 0.05 if each.seen.is_half else 1e-3


def _judged(each: MicroBatch) -> Array:
    """Return the trained cells that are not padding. Another rule reports trained padding."""
    return np.asarray(each.live & (each.documents >= 0))


def _moves(each: MicroBatch, probe: Probe) -> Array:
    """Return the judged cells that the probe moved by more than rounding does."""
    return np.asarray(_judged(each) & (probe.moved.ravel() > _tolerance(each)))


def is_repeatable(each: MicroBatch) -> bool:
    """Whether a run with nothing disturbed gave what the real pass gave."""
    control = each.seen.probes[0].moved.ravel()
    return bool((control[_judged(each)] <= _tolerance(each) / 2).all())


def _since_disturbed(groups: Array, probe: Probe) -> Array:
    """Return how far each cell is from the latest disturbed one of its group, or else -1."""
    cells = np.arange(groups.size)
    latest = np.maximum.accumulate(np.where(probe.cells.ravel() & (groups >= 0), cells, -1))
    return np.where((latest >= 0) & (groups[latest] == groups), cells - latest, -1)


def probed_batches(step: Step) -> list[MicroBatch]:
    batches = step.batches if isinstance(step, ObservedStep) else []
    tested = (each for each in batches if len(each.seen.probes) > 1 and _judged(each).any())
    return list(filter(is_repeatable, tested))


@documents_isolated.also(when=probed_batches)
def sees_its_own_past_alone(step: Step) -> Violations:
    batches = probed_batches(step)
    for each in batches:
        yield from _sees_nothing_else(each)
    blind = [found for each in batches for found in _blind_spots(each)]
    # In other data documents may end unmarked, so only a model that is mostly blind is blamed.
    is_traced = isinstance(batches[0].batch, TracedBatch)
    is_blamed = is_traced or 2 * sum(map(bool, blind)) > max(len(blind), 2)
    if is_blamed and not has_no_attention(batches):
        yield from filter(None, blind)


def what_is_seen(training: Training) -> str:
    """Return what the probes show a token to see, as a phrase. It is empty if there are none."""
    steps = list(filter(probed_batches, training.steps))
    causes = {violation.cause for step in steps for violation in sees_its_own_past_alone(step)}
    batches = [each for step in steps for each in probed_batches(step)]
    if any(map(_sees_other_records, batches)):
        causes.add("leak")
    others = {"leak": "other records", "future": "later tokens", "padding": "padding"}
    own = "part of its own past" if "blind" in causes else "its own past"
    return " and ".join([own, *(others[cause] for cause in others if cause in causes)]) * bool(
        steps
    )


def _sees_other_records(each: MicroBatch) -> bool:
    """Where generated records may run together, a document is a whole row."""
    if not isinstance(each.batch, TracedBatch) or not each.batch.policy.cross_documents:
        return False
    records = sequences_in(each.batch)
    return any(
        not np.isin(records[_moves(each, probe)], records[probe.cells.ravel()]).all()
        for probe in each.seen.probes[1:]
    )


def has_no_attention(batches: list[MicroBatch]) -> bool:
    """True if no position sees an earlier one, and the model has nothing that is meant to."""
    if batches[0].seen.has_attention:
        return False
    return all(found for each in batches for found in _blind_spots(each))


def _table(probe: Probe) -> dict[str, Array]:
    return {
        "disturbed": np.where(probe.cells.ravel(), "x", "."),
        "moved by": np.array([f"{share:.0%}" for share in np.nan_to_num(probe.moved.ravel())]),
    }


def _sees_nothing_else(each: MicroBatch) -> Violations:
    batch = each.batch
    documents = each.documents
    found = []
    for probe in each.seen.probes[1:]:
        moves = _moves(each, probe) & (_since_disturbed(documents, probe) < 0)
        # A cell whose own document is disturbed later on may see that, or another document.
        is_ahead = np.isin(documents, documents[probe.cells.ravel()])
        found += [(False, probe, cell) for cell in first(moves & ~is_ahead)]
        found += [(True, probe, cell) for cell in first(moves & is_ahead)]
    causes: set[str] = set()
    for has_later, probe, cell in sorted(found, key=lambda entry: entry[0]):
        row, column = divmod(cell, batch.width)
        in_row = probe.cells[row]
        earlier = documents[cell - column : cell][in_row[:column] != 0]
        cause = "leak"
        what = "the document before it"
        if not in_row.any():
            what = "another row"
        elif not earlier.size or (has_later and not causes):
            cause = "future"
            what = "the tokens after it"
        elif (earlier < 0).all():
            cause = "padding"
            what = "the padding before it"
        message = f"In step {each.step}, {batch.name(cell)} is trained, and attends to {what}."
        if cause == "leak" and isinstance(batch, TracedBatch):
            message += run_together_hint(batch)
        if cause not in causes:
            causes.add(cause)
            yield at(batch, cell, cause, message, "position", _table(probe))


def _stretches(each: MicroBatch) -> Array:
    """Return, for each cell, a number that it shares only with cells that it is sure to see."""
    batch = each.batch
    starts = each.starts
    if batch.policy.cross_documents:  # Documents may then see each other, and need not.
        starts[1:] |= batch.tokens[:-1] == EOS
        if each.seen.positions is not None:
            starts |= np.diff(each.seen.positions.ravel(), prepend=0) < 0
    if each.seen.pieces is not None:
        starts |= np.diff(each.seen.pieces.ravel(), prepend=0) != 0
    return np.where(each.documents < 0, -1, np.cumsum(starts))


def _blind_spots(each: MicroBatch) -> list[Violation | None]:
    """Return an entry for each document that had to move: a violation if it did not."""
    batch = each.batch
    stretches = _stretches(each)
    found: list[Violation | None] = []
    for probe in each.seen.probes[1:]:
        distance = _since_disturbed(stretches, probe)
        must_move = _judged(each) & (distance > 0) & (distance < (each.seen.window or np.inf))
        is_still = probe.moved.ravel() < 1e-8
        for stretch in np.unique(stretches[must_move]):
            own = must_move & (stretches == stretch)
            # In half precision a weak influence on one position may be rounded away.
            is_blind = is_still[own].all() if each.seen.is_half else is_still[own].any()
            if not is_blind:
                found.append(None)
                continue
            (cell,) = first(own & is_still)
            message = (
                f"In step {each.step}, {batch.name(cell)} is trained, and cannot attend to "
                f"{batch.name(cell - distance[cell])}, which is before it in its document. "
                "If a window is meant, declare it: --set attention_window=N."
            )
            found.append(at(batch, cell, "blind", message, "position", _table(probe)))
    return found


def _unmarked_starts(training: Training) -> list[Array]:
    """Return where a further document seems to start, in each probed batch of a user's own data.

    A token that opens or closes every document marks them. One that is always followed by the same
    few tokens marks the turns of a chat.
    """
    batches = [each for each in training.batches if len(each.seen.probes) > 1]
    if training.source or training.policy.cross_documents or not batches:
        return []
    tokens = np.concatenate([each.batch.tokens for each in batches])
    documents = np.concatenate([each.documents for each in batches])
    opens = np.concatenate([each.starts for each in batches])
    opens &= documents >= 0
    closes = (np.roll(opens, -1) | (np.roll(documents, -1) < 0)) & (documents >= 0)
    for edges, offset in ((opens, 0), (closes, 1)):
        markers = np.unique(tokens[edges])
        inner = np.isin(tokens, markers) & ~opens & ~closes & (documents >= 0)
        followers = np.unique(tokens[np.roll(inner, 1)])
        if len(markers) == 1 and edges.sum() > 3 and len(followers) > _MOST_ROLES:
            cuts = np.cumsum([each.batch.tokens.size for each in batches])[:-1]
            return np.split(np.roll(inner, offset), cuts)
    return []


@documents_isolated.also(when=_unmarked_starts)
def _seeming_documents_are_apart(training: Training) -> Violations:
    batches = (each for each in training.batches if len(each.seen.probes) > 1)
    for each, starts in zip(batches, _unmarked_starts(training), strict=True):
        if not is_repeatable(each):
            continue
        groups = np.cumsum(starts | each.starts)
        for probe in each.seen.probes[1:]:
            is_apart = _since_disturbed(groups, probe) < 0
            is_after = _since_disturbed(each.documents, probe) > 0
            for cell in first(_moves(each, probe) & is_apart & is_after):
                message = (
                    "The rows seem to hold several documents, marked by a token that starts or "
                    f"ends each, and these see each other: as at {each.batch.name(cell)} in step "
                    f"{each.step}. If that is meant, declare it: --set cross_documents=true."
                )
                yield Violation("unmarked documents", message, warning=True)
                return


@documents_isolated.also()
def _records_in_a_row_are_apart(deliveries: Deliveries) -> Violations:
    text = (
        "they share a row, and no position, mask or offset marks where one ends. So each attends "
        "to those before it. If that is meant, declare it: --set cross_documents=true."
    )
    yield from in_records(deliveries.run_together, "unmarked documents", text)
