"""Rules on which of an example's tokens are labels."""

import numpy as np

from seqcheck.core.chat import Chat
from seqcheck.core.fields import IGNORE
from seqcheck.core.rollouts import Rollouts, Sample, ScoredRow
from seqcheck.core.spec import Observes
from seqcheck.rules.chat_answers import (
    answers_of,
    has_answers,
    trained_empty_reasoning,
    trained_markup,
)
from seqcheck.rules.chat_templates import is_in_a_printed_part, merges, named
from seqcheck.rules.labels import wrong_target
from seqcheck.rules.rollout_rows import NOTHING, has_whole_rows, in_row, whole_rows
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violations, at, first, first_of, in_chat, in_records
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.run import Run
from seqcheck.trace.traced import TracedBatch
from seqcheck.trace.untraced import UntracedBatch


@rule(
    "supervision-exact",
    "tokens",
    needs="If it returns labels, name their key: --set labels_key=NAME.",
    reads=Observes.BATCHES | Observes.CHATS | Observes.ROLLOUTS,
    when=lambda batch: batch.has_targets,
)
def supervision_exact(batch: TracedBatch) -> Violations:
    """Exactly the intended tokens are targets.

    Prompts that are trained on, and completions that are not, leave the loss curve looking normal.
    What a chat template adds to an answer and trains on, such as an empty think block, warns.
    """
    source = batch.source
    due = batch.expected != IGNORE
    for cell in first(due & ~batch.live):
        message = f"{source.name_of(batch.expected[cell])} should be a target, and is masked."
        yield wrong_target(batch, cell, "not trained", message)
    extra = batch.live & ~due & batch.in_order
    extra[:-1] &= batch.predicts[:-1] == batch.tokens[1:]
    if batch.fields.shifted and len(source.tokens):
        last = batch.live & ~due & ~batch.continues & (batch.origin >= 0)
        last &= batch.predicts == source.tokens.take(batch.origin + 1, mode="clip")
        extra |= last & ~source.opens.take(batch.origin + 1, mode="clip")
    for cell in first(extra):
        message = f"{source.name_of(batch.predicts[cell])} should be masked, and is a target."
        yield wrong_target(batch, cell, "trained", message)


@supervision_exact.also()
def _stored_masks_applied(records: Records) -> Violations:
    text = "the prompt is trained on, though their completion_mask leaves it out."
    yield from in_records(records.having(RecordFlag.PROMPT_TRAINED), "mask ignored", text)


def _targets_known(run: Run) -> bool:
    if run.policy.splits:
        return False  # Each split costs one target, and it may be an example's only one.
    all_dropped = not run.batches and run.policy.drops_unsupervised and bool(run.source.sequences)
    return all_dropped or any(stage.has_targets for stage in run.stages)


@rule(
    "has-supervision",
    "batch",
    needs="It needs labels, and examples that are not split or wrapped.",
    warning=True,
    when=_targets_known,
)
def has_supervision(run: Run) -> Violations:
    """Every example keeps at least one target.

    An example whose targets were all truncated costs compute and teaches nothing, and a batch of
    such examples has a loss of 0/0. One that never had a target is not held against the code.
    """
    source = run.source
    stage = next((stage for stage in reversed(run.stages) if stage.has_targets), run.final)
    for sequence in source.sequences:
        span = sequence.span
        had = source.supervised[sequence.start + 1 : sequence.stop].any()
        if had and stage.seen[span].any() and not stage.trained[span].any():
            for batch in stage.batches:
                own = np.flatnonzero((batch.origin >= span.start) & (batch.origin < span.stop))
                if own.size:
                    message = f"No target is left of {sequence.name}."
                    ids = tuple(batch.tokens[own].tolist())
                    violation = at(batch, own[-1], "no target", message, document=ids)
                    yield violation.measuring("targets", Bound("at least", 1), 0)
                    return


@has_supervision.also(when=lambda b: b.has_targets and not (b.is_shard or b.policy.cross_documents))
def _each_segment_has_a_target(batch: UntracedBatch) -> Violations:
    bare = ~batch.per_segment(batch.live)
    if not bare.any():
        return
    # A segment of one repeated id is padding, or a lone token that could never have a target.
    varied = np.append(batch.tokens[1:] != batch.tokens[:-1], False)
    varied[batch.segments[1:] - 1] = False
    if batch.mask is not None:
        varied[:-1] &= batch.real[:-1] & batch.real[1:]
    if (cell := first_of(batch.segments[bare & batch.per_segment(varied)])) is not None:
        message = f"The example that starts at {batch.name(cell)} has no target."
        yield at(batch, cell, "no target", message)


@has_supervision.also()
def _each_record_has_a_target(records: Records) -> Violations:
    untrained = ~records.having(RecordFlag.TRAINED)
    kept = records.having(RecordFlag.KEPT)
    overlong = records.having(RecordFlag.OVERLONG)
    reasons = {
        f"longer than {records.limit}": untrained & overlong,
        "dropped by the trainer": ~kept,
        "kept in the batches all the same": untrained & kept,
    }
    text = "no token is trained on."
    if not (untrained & kept).any():
        text = f"the trainer drops them, so {text}"
    yield from in_records(untrained, "no target", text, reasons)


@has_supervision.also(when=lambda chat: chat.generates)
def _answers_have_words(chat: Chat) -> Violations:
    if not chat.unknown_roles and not any(turn.is_last for turn in chat.turns):
        message = "The last message is not the assistant's, so what it says is never answered."
        yield in_chat(chat, None, "no answer", message)
    for turn in chat.turns:
        if turn.is_due and turn.is_empty:
            message = (
                f"The answer in message {turn.message + 1} is empty, so it teaches the model to "
                "stop at once."
            )
            yield in_chat(chat, turn.own and turn.own[0], "empty answer", message)


@supervision_exact.also(when=lambda chat: chat.is_templated and has_answers(chat))
def _only_the_answers_are_trained(chat: Chat) -> Violations:
    # A merged token belongs to both sides, and has a rule of its own.
    merged = {chat.token_at(len(t.prompt)) for t in chat.turns if t.prompt and merges(chat, t)}
    for piece in chat.pieces:
        if not piece.span:
            continue
        in_prompt = chat.masking != "nothing" and piece.message < chat.prompt_messages
        tokens = [token for token in chat.inside(*piece.span) if token and token not in merged]
        trained = [token for token in tokens if chat.trained[token]]
        if piece.role == "assistant" and not in_prompt:
            if (token := first_of(t for t in tokens if not chat.trained[t])) is not None:
                part = "part of " if trained else ""
                message = f"The loss leaves out {part}{named(piece)}, which is the assistant's."
                place = int(chat.offsets[token, 0])
                only_warns = piece.kind == "reasoning"
                cause = "reasoning not trained" if only_warns else "answer not trained"
                yield in_chat(chat, place, cause, message, warning=only_warns)
        elif trained and (in_prompt or chat.masking == "all but answers"):
            message = f"The loss takes in {named(piece)}, which should be masked."
            yield in_chat(chat, int(chat.offsets[trained[0], 0]), "prompt trained", message)
        elif trained and chat.masking == "prompt":
            message = (
                f"The loss takes in {named(piece)}, since all of a completion is trained on. "
                "Keep only the assistant's messages there, and the rest in the prompt."
            )
            yield in_chat(chat, piece.span[0], "other roles trained", message, warning=True)


@supervision_exact.also(when=lambda chat: chat.is_templated and has_answers(chat))
def _nothing_invented_is_trained(chat: Chat) -> Violations:
    for turn, start, stop in answers_of(chat):
        if empty := trained_empty_reasoning(chat, turn, start):
            yield empty
        elif any(is_in_a_printed_part(chat, piece) for piece in chat.pieces):
            return
        elif chat.masking == "all but answers" or (
            chat.masking == "prompt" and turn.message == chat.prompt_messages
        ):
            yield from trained_markup(chat, turn, start, stop)


@supervision_exact.also(when=has_whole_rows)
def _only_sampled_tokens_weigh(rollouts: Rollouts) -> Violations:
    for row, sample, due in whole_rows(rollouts):
        live = np.abs(row.weights) > NOTHING
        for cell in first(live & ~due):
            what, cause = _what_is(row, sample, cell)
            message = f"{rollouts.name(row.tokens[cell])} {what}, and should weigh nothing."
            yield in_row(rollouts, row, cell, cause, message)
        # A row with no weight at all has the wrong advantage, if anything.
        if rollouts.has_advantages and not live.any():
            continue
        for cell in first(due & ~live):
            message = f"{rollouts.name(row.tokens[cell])} was sampled, and weighs nothing."
            yield in_row(rollouts, row, cell, "not trained", message)


def _what_is(row: ScoredRow, sample: Sample, cell: int) -> tuple[str, str]:
    if not row.visible[cell]:
        return "is padding, or follows the end token", "padding trained"
    if np.count_nonzero(row.visible[:cell]) < len(sample.prompt):
        return "is in the prompt", "prompt trained"
    if sample.is_masked:
        return "is in a truncated completion, which is to be masked", "truncated trained"
    return "is a tool's output", "tool output trained"
