"""The rule on end tokens."""

import numpy as np

from seqcheck.core.chat import Chat
from seqcheck.core.spec import Observes
from seqcheck.rules.chat_answers import answers_of, ends_of, has_answers
from seqcheck.rules.labels import wrong_target
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import (
    Violation,
    Violations,
    at,
    excerpt,
    first,
    first_of,
    in_chat,
    in_records,
    in_sequence,
)
from seqcheck.trace.dataset import RecordFlag, Records
from seqcheck.trace.run import Run
from seqcheck.trace.training import Training
from seqcheck.trace.untraced import UntracedBatch
from seqcheck.trace.vocabulary import EOS

_LONG_ROW = 128


@rule(
    "one-terminator",
    "tokens",
    needs="It needs text or chat rows, to which the target adds the end token.",
    reads=Observes.BATCHES | Observes.CHATS,
    when=lambda run: run.encoding.adds_eos and not run.final.unreadable,
    concerns=lambda spec: spec.inputs.adds_eos,
)
def one_terminator(run: Run) -> Violations:
    """An untruncated text or chat example ends in exactly one supervised end token.

    A model that never sees an end token as a target never learns to stop. In a conversation that
    goes for every answer, and the token must be one that generation stops at.
    """
    source = run.source
    stage = run.final
    eos = run.encoding.eos_token_id
    for sequence in source.sequences:
        last = sequence.stop - 1
        if run.may_leave_parts:
            break  # An end token may open a row that was never dealt.
        if sequence.overlong or last == sequence.start or not stage.seen[last - 1]:
            continue
        if source.ends_in_eos(sequence) and not stage.seen[last] and not stage.trained[last]:
            message = f"There is no end token after {sequence.name}."
            violation = in_sequence(stage, last, "no end token", message)
            yield violation.measuring("next token", eos, None, token=source.tokens[last - 1])
    for batch in stage.batches:
        ends = batch.tokens == eos
        doubled = batch.strays[ends[batch.strays] & ends[batch.strays - 1]]
        if (cell := first_of(doubled)) is not None:
            violation = at(batch, cell, "two end tokens", "An example has an end token too many.")
            yield violation.measuring("next token", None, eos)
        # In a collated batch, the token that such an end token displaces is reported as lost.
        early = batch.strays[ends[batch.strays] & (batch.predicts[batch.strays - 1] == eos)]
        early = early[(batch.origin[early - 1] >= 0) & ~ends[early - 1] & run.first.is_excerpt]
        if (cell := first_of(early)) is not None:
            message = (
                f"An end token is trained on after {batch.name(cell - 1)}, where the example does "
                "not end. If a cut example is meant to get one, declare it: --set keeps_eos=true."
            )
            yield at(batch, cell, "early end token", message)
        for cell in first((batch.expected == eos) & ~batch.live & batch.has_targets):
            yield wrong_target(batch, cell, "masked", "An end token is not a target.")


@one_terminator.also(when=lambda b: b.has_targets and b.mask is not None and b.width > 2)
def _not_masked_as_padding(batch: UntracedBatch) -> Violations:
    if batch.is_shard:
        return
    (pad,) = batch.tokens[first(batch.padding)].tolist() or [batch.context.pad_token_id]
    real = batch.real.reshape(batch.rows, -1)
    lasts = batch.row_starts + batch.width - 1 - real[:, ::-1].argmax(axis=1)
    lasts = lasts[batch.real[lasts] & (lasts % batch.width > 1) & (batch.tokens[lasts] == pad)]
    masked = lasts[batch.live[lasts - 2] & ~batch.live[lasts - 1]]
    if masked.size and not (batch.predicts == pad).any():
        message = (
            f"The end token at {batch.name(masked[0])} has the pad id and is no target, nor is "
            "any other. The model will not learn to stop."
        )
        yield at(batch, masked[0], "masked", message, warning=True)


def _ends_of_texts(training: Training) -> set[int] | None:
    """Return the ids that may end a text, if the job's labels are known and some must be one."""
    if not all(each.seen.is_decoded for each in training.batches) or not training.batches:
        return None
    if training.source:  # Elsewhere, each record's own end is judged.
        return None if training.source.encoding.adds_eos else {EOS}
    tokenizers = (event for process in training.job for event in process.all("tokenizer"))
    return next((set(event["added"]) for event in tokenizers), None)


@one_terminator.also(when=_ends_of_texts)
def _some_text_ends(training: Training) -> Violations:
    ends = list(_ends_of_texts(training) or ())
    passes = [each.seen for each in training.batches]
    if any(np.isin(each.targets, ends).any() for each in passes):
        return
    message = "There is no end token among the targets, so the model does not learn to stop."
    # Long rows that are all labels may be cut from texts whose ends are yet to come.
    may_come = not training.source and all(each.tokens.shape[1] >= _LONG_ROW for each in passes)
    yield Violation("no end token", message, warning=may_come or not training.whole)


@one_terminator.also()
def _each_record_ends_once(records: Records) -> Violations:
    having = records.having
    if records.knows_ends:
        truncated = having(RecordFlag.END_TRUNCATED | RecordFlag.TRAINED)
        unended = having(RecordFlag.NO_END)
        text = "no end token is trained on at the end, so they do not teach the model to stop."
        reasons = {
            f"cut off by {records.limit}": truncated,
            "missing or masked": unended & ~truncated,
        }
        yield from in_records(truncated | unended, "no end token", text, reasons)
    twice = having(RecordFlag.TWO_ENDS) & ~having(RecordFlag.PADDING_TRAINED)
    yield from in_records(twice, "two end tokens", "two end tokens in a row are trained on.")


@one_terminator.also(when=has_answers)
def _each_answer_ends_once(chat: Chat) -> Violations:
    for turn, _, stop in answers_of(chat):
        ends = ends_of(chat, turn, stop)
        which = f"message {turn.message + 1}"
        trained = [token for token in ends if chat.trained[token]]
        if trained and (turn.is_last or chat.ids[trained[0]] in chat.endings.turn):
            yield from _stops_there(chat, trained)
        if not chat.is_templated and not trained[1:]:
            continue  # The records' own flags say whether plain text ends.
        if not ends:
            message = f"No end token follows {which}, so it does not teach the model to stop."
            yield in_chat(chat, max(stop - 1, 0), "no end token", message, warning=True)
        elif not trained:
            message = (
                f"The end token of {which}, {excerpt(chat.spelt(ends[0]))}, is not trained on, so "
                "the model does not learn to stop."
            )
            yield in_chat(chat, int(chat.offsets[ends[0], 0]), "masked", message)
        elif trained[1:]:
            message = f"Two end tokens follow {which}, and both are trained on."
            place = int(chat.offsets[trained[1], 0])
            yield in_chat(chat, place, "two end tokens", message, warning=True)


def _stops_there(chat: Chat, ends: list[int]) -> Violations:
    ids = {chat.ids[token] for token in ends}
    endings = chat.endings
    name = excerpt(chat.spelt(ends[0]))
    place = int(chat.offsets[ends[0], 0])
    if endings.stops is not None and not ids & endings.stops:
        message = (
            f"Answers end in {name}, which is not a token that the model's generation stops at."
        )
        if ids & endings.added:
            message += (
                " TRL adds it to the saved generation config, but the tokenizer keeps its "
                "eos_token, and a server that reads only that will run on."
            )
        message += f" Make {name} the eos_token."
        yield in_chat(chat, place, "not a stop token", message, warning=True)
    if endings.learnable is not None and not ids & endings.learnable:
        message = (
            f"Answers end in {name}, which the model does not end with yet. LoRA leaves its rows "
            "of the embedding and the head frozen, so if they are untrained it is never learnt. "
            "Add embed_tokens and lm_head to lora_modules_to_save, or use the model's own token."
        )
        yield in_chat(chat, place, "frozen end token", message, warning=True)
