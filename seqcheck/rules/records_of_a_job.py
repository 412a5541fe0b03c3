"""The rules on loaders, as a running job shows them: its epochs, steps, resumes and evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from seqcheck.core.explain import listed
from seqcheck.rules.data_order import ENOUGH_TO_SHUFFLE, order_follows_seed, resume_is_suffix
from seqcheck.rules.dp_partition import dp_partition
from seqcheck.rules.evaluation import evaluation_held_out
from seqcheck.rules.tokens_kept import tokens_conserved
from seqcheck.rules.violation import Violation, Violations, in_records
from seqcheck.trace.dataset import Deliveries
from seqcheck.trace.record_uses import RecordUses, Round
from seqcheck.trace.table import lines
from seqcheck.trace.training import ObservedStep, Training
from seqcheck.trace.vocabulary import BOS, EOS, FIRST_TRACED, NONE


def _uses(training: Training) -> RecordUses | None:
    return RecordUses(training) if training.source else None


def unread(training: Training) -> str:
    """Return what a job that was allowed to stop left of its first epoch, or an empty string."""
    used = training.source and RecordUses(training, resumed=True)
    if not used or not used.may_leave(first := used.epochs[0]) or not used.missing(first):
        return ""
    return f"{len(used.missing(first))} {used.noun}s"


def _repeated(used: RecordUses, epoch: Round) -> Violation:
    repeats = epoch.repeats
    missing = used.missing(epoch)
    counts = used.counts.values()
    spread = max(counts) - (0 if missing else min(counts))
    on_one_rank = any(one.rank == other.rank for one, other in repeats)
    in_one_step = sum(one.step == other.step for one, other in repeats) > len(repeats) / 2
    few = len(missing) >= used.step_size and len(repeats) < len(counts) / 2
    drawn = on_one_rank and not in_one_step and (spread >= 3 or few) and epoch.number == 1
    if used.by_token:  # Windows of a stream may be drawn anywhere, or overlap.
        drawn = on_one_rank or not in_one_step
    one, other = repeats[0]
    message = (
        f"{used.noun.title()} {used.name(one.unit)} is trained on in step {one.step} on rank "
        f"{one.rank}, and again in step {other.step} on rank {other.rank}, before the "
        "epoch is over."
    )
    if left := sum(use.step > other.step for use in epoch.firsts.values()) + len(missing):
        message += f" It has {left} {used.noun}s left then."
    if drawn:
        message += " That is right only if records are meant to be drawn with replacement."
    shown = next(uses for uses in used.steps if other in uses)[:12]
    marks = [at for at, use in enumerate(shown) if use.unit == one.unit]
    names = [used.name(use.unit) for use in shown]
    table = lines({"rank": [use.rank for use in shown], used.noun: names}, marks)
    return Violation("repeated", message, table, drawn, size=len(repeats))


def _is_unusual(used: RecordUses, missing: Sequence[int]) -> bool:
    """True if each record has an empty answer, a system prompt or a tool's turn."""
    source = used.training.source
    assert source is not None
    examples = {source.sequence_at(unit).example if used.by_token else unit for unit in missing}
    return all(
        any(not len(m.tokens) or m.role in ("system", "tool") for m in source.rows[each].messages)
        for each in examples
    )


def _fill_the_limit(used: RecordUses, missing: Sequence[int]) -> bool:
    """True if a job that drops long records has lost those that fit exactly, and only those."""
    policy = used.training.policy
    full = [record for record, length in used.lengths.items() if length == policy.limit]
    return policy.drops_overlong and len(full) > 1 and full == list(missing)


def _lost(used: RecordUses, epoch: Round) -> Violations:
    missing = used.missing(epoch)
    training = used.training
    when = f"not trained on in epoch {epoch.number}" if used.epochs[1:] else "never trained on"
    names = listed(map(used.name, missing))
    message = f"{len(missing)} of {used.records} {used.noun}s are {when}: {names}."
    if epoch is not used.epochs[-1] and used.epochs[epoch.number].carried:
        # A step of the next epoch may have counted for this one.
        message = f"At least {message}"
    size = len(missing)
    is_cut_off = epoch is used.epochs[-1] and used.loaders_ended < epoch.number
    if _is_unusual(used, missing):
        message += " They are dropped for an empty answer, a system prompt or a tool's turn."
        yield Violation("shape dropped", message, warning=True, size=size)
    elif not used.by_token and _fill_the_limit(used, missing):
        message += f" Each has exactly {training.policy.limit} tokens, which the limit allows."
        yield Violation("lost", message, size=size)
    elif used.has_gaps(epoch) or (size >= used.step_size and not is_cut_off):
        yield Violation("lost", message, size=size)
    elif size >= used.step_size:
        steps = len(training.steps)
        message += f" The command ends there. If it is meant to, say so: --steps {steps}."
        if training.is_followed:
            message += " The next job does not start from its weights, so it is no resume."
        # A DataLoader that gave whole epochs before, and is left unfinished, met a limit on steps.
        yield Violation("unread", message, warning=used.loaders_ended > 0, size=size)
    elif not training.policy.allows_tail("drop") and not used.by_token:
        message += " That is less than a step. If it is meant, declare it: --set dp_tail=drop."
        yield Violation("tail lost", message, warning=True, size=size)


def _epoch_faults(used: RecordUses) -> Violations:
    """A stream of tokens need not end with an epoch, so only its first is judged."""
    for epoch in used.epochs[:1] if used.by_token else used.epochs:
        if epoch.repeats:
            yield _repeated(used, epoch)
            return  # Where the later epochs begin is not known.
        if used.missing(epoch) and not used.may_leave(epoch):
            yield from _lost(used, epoch)


def _own_faults(training: Training) -> list[Violation]:
    """A job that resumes another may begin in mid-epoch, and is judged only together with it."""
    return [] if training.earlier_steps else list(_epoch_faults(RecordUses(training)))


@dp_partition.also(when=lambda job: job.source and (not unread(job) or _own_faults(job)))
def _each_record_once_in_each_epoch(training: Training) -> Violations:
    yield from _own_faults(training)


def _resumes_a_sound_job(training: Training) -> bool:
    if not (training.source and training.earlier_steps):
        return False
    epochs = RecordUses(training, resumed=True).epochs
    return all(use.step > len(training.earlier_steps) for e in epochs for _, use in e.repeats)


@resume_is_suffix.also(when=_resumes_a_sound_job)
def _resumed_job_takes_what_was_left(training: Training) -> Violations:
    earlier = training.earlier_steps
    start = f"A job resumes from the weights of step {len(earlier)}."
    for fault in _epoch_faults(RecordUses(training, resumed=True)):
        is_warning = fault.warning and fault.cause != "repeated"
        yield replace(fault, message=f"{start} {fault.message}", warning=is_warning)
    if earlier[-1].window.has_state and not training.steps[0].window.has_state:
        message = f"{start} Its optimizer starts afresh, without the state that it had then."
        yield Violation("optimizer state", message, warning=True)


def _whole_epochs(training: Training) -> list[Round]:
    """Return the epochs whose orders could tell a shuffle from none, if there are several."""
    used = training.source and RecordUses(training, resumed=True)
    if not used or len(used.counts) < 2 * ENOUGH_TO_SHUFFLE or any(e.repeats for e in used.epochs):
        return []
    epochs = [epoch for epoch in used.epochs if len(epoch.steps) > 2]
    return epochs if len(epochs) > 1 else []


@order_follows_seed.also(when=_whole_epochs)
def _order_changes(training: Training) -> Violations:
    for one, other in pairwise(_whole_epochs(training)):
        if all(ours == theirs for ours, theirs in zip(one.order[:-1], other.order, strict=False)):
            message = (
                f"Epochs {one.number} and {other.number} take the records in one order, so the "
                "same ones share each step. Shuffle with the epoch's number, as set_epoch does."
            )
            yield Violation("same every epoch", message, warning=True)


def _evaluated_after_training(training: Training) -> dict[int, set[int]]:
    """Return the evaluated units. Those of the step to come may be a reference's, and are not."""
    used = _uses(training)
    if not used:
        return {}
    coming = {uses[0].step: {use.unit for use in uses} for uses in used.steps if uses}
    found = {step: units - coming.get(step, set()) for step, units in used.evaluated.items()}
    return {step: units for step, units in found.items() if units and step > 1}


@evaluation_held_out.also(when=_evaluated_after_training)
def _evaluated_records_are_not_trained(training: Training) -> Violations:
    used = RecordUses(training)
    evaluated = set[int]().union(*_evaluated_after_training(training).values())
    if both := sorted(evaluated & used.counts.keys()):
        message = (
            f"{len(both)} of the {len(evaluated)} {used.noun}s that are evaluated are trained on "
            f"too, so the evaluation loss looks better than it is: {listed(map(used.name, both))}."
        )
        yield Violation("overlap", message, size=len(both))


def records_in(step: ObservedStep, training: Training) -> int:
    """Return a step's generated records, or else its documents."""
    if training.source:
        return sum(len(each.examples) for each in step.batches)
    return sum(len(np.unique(each.documents[each.live])) for each in step.batches)


@dp_partition.also(when=lambda job: job.intent.rows_per_step and not job.unseen)
def _steps_have_the_declared_size(training: Training) -> Violations:
    meant = training.intent.rows_per_step
    assert meant is not None
    sizes = {step.number: records_in(step, training) for step in training.steps}
    used = _uses(training)
    # An epoch's last step may be short. In other data, that may be any step but the first.
    lasts = {use.step for e in used.epochs for use in e.steps[-1]} if used else list(sizes)[1:]
    for number, size in sizes.items():
        if size > meant or (size < meant and number not in lasts):
            message = (
                f"Step {number} takes {size} records on all ranks together, and rows_per_step "
                f"says {meant}."
            )
            yield Violation("step size", message, size=size / meant)


@tokens_conserved.also(can_pass=False)
def _no_missing_value_is_written(training: Training) -> Violations:
    if training.source and any(NONE in each.seen.tokens for each in training.batches):
        message = (
            "The rows hold the word None, which no record has. A missing value, such as an unset "
            "system prompt, seems to be formatted into the text."
        )
        yield Violation("missing value", message, warning=True)


def inner_start(training: Training) -> Violations:
    """Warn if BOS parts a record's prompt from the rest of it, as when each is encoded alone.

    A search applies it where it gave the tokenizer a start token that the user's may not have.
    """
    source = training.source
    if source is None:
        return
    for row in (row for each in training.batches for row in each.seen.tokens):
        tokens = row[(row >= FIRST_TRACED) | np.isin(row, (BOS, EOS))]
        origins = source.origin(tokens[:-2])
        goes_on = (origins >= 0) & (source.tokens.take(origins + 1, mode="clip") == tokens[2:])
        if (goes_on & ~source.closes[origins] & (tokens[1:-1] == BOS)).any():
            message = (
                "With a tokenizer that adds a start token, one stands between a prompt and its "
                "completion. Encode the completion with add_special_tokens=False. If your "
                "tokenizer adds none, say so: --set bos=false."
            )
            yield Violation("inner start token", message, warning=True)
            return


@dp_partition.also(when=lambda deliveries: deliveries.repeated is not None)
def _each_record_comes_once(deliveries: Deliveries) -> Violations:
    assert deliveries.repeated is not None
    text = "they are trained on more than once in an epoch."
    yield from in_records(deliveries.repeated, "repeated", text)
