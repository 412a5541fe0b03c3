"""Judges the records of a command's job, and gives its totals and views."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.chat import Endings
from seqcheck.core.data_summary import DataSummary, View, histogram
from seqcheck.core.explain import share
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.core.result import Result
from seqcheck.core.trained import UNNAMED, Trained
from seqcheck.preflighting.command.chats import TrainedChats
from seqcheck.preflighting.command.fates import Fates, RecordSide, documents_of
from seqcheck.preflighting.command.seen_rows import SeenRows
from seqcheck.preflighting.data import record_findings, views
from seqcheck.preflighting.data.shapes import ByShape
from seqcheck.preflighting.documents import Documents, RecordFlagger
from seqcheck.preflighting.listing import Listing
from seqcheck.preflighting.matching.matcher import Matcher, trained_by_role
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.rules.rule import all_rules
from seqcheck.trace.dataset import Deliveries, Overlap, RecordFlag, Records
from seqcheck.trace.trained import TrainedOnce
from seqcheck.trace.vocabulary import IGNORE

_OWN_TEMPLATE = (
    "\nThe trainer does not use the tokenizer's chat template. Serve the model with the trainer's, "
    "or save that with the tokenizer."
)


def totals_of(
    epoch: SeenRows, segments: Documents, lengths: Counter[int], limit: int | None
) -> DataSummary:
    """`lengths` counts the sequences of each length, before any cut."""
    kept = len(segments.tokens)
    tokens = max(sum(length * count for length, count in lengths.items()), kept)
    trained = int(np.count_nonzero(segments.labelled))
    return DataSummary(
        records=0,
        max_length=limit,
        tokens=tokens,
        trained=trained,
        context=kept - trained,
        cut=tokens - kept,
        padding=epoch.training.padding,
        batches=epoch.training.widths.total(),
        largest_batch=epoch.training.largest,
        lengths=histogram(lengths, limit),
    )


def of_documents(
    segments: Documents, tokenizer: object, ends: Sequence[int], base: Result
) -> list[Result]:
    """Judge the segments with no records to match them to. The findings number none."""
    count = len(segments.lengths)
    # Full rows that are all labels are cut from a stream, and need not end in an end token.
    is_full = segments.lengths == segments.lengths.max()
    is_stream = is_full.mean() > 0.5 and segments.labelled.mean() > 0.9
    records = Records(
        flags=np.zeros(count, np.uint16),
        policy=Policy(),
        pairs=False,
        knows_ends=bool(ends) and not is_stream,
        vocabulary=None,
    )
    numbered = replace(segments, records=np.arange(count))
    RecordFlagger(records, tokenizer, list(ends)).as_trained(numbered)
    hint = "\nGive --data to have the records named." * bool(segments.labelled.any())
    return [
        replace(r, rows=(), message=r.message + hint) if r.rows else r
        for r in record_findings.of_evidence(records, base, count, "documents")
    ]


def trained_of(
    segments: Documents, tokenizer: Any, ends: Sequence[int], epoch: SeenRows
) -> Trained:
    """Return what is trained, where no records name the segments."""
    listing = Listing()
    labels = np.where(segments.labelled, segments.tokens, IGNORE)
    parts = (np.split(each, segments.stops[:-1]) for each in (segments.tokens, labels))
    listing.uses = [TrainedOnce(UNNAMED, *each) for each in zip(*parts, strict=True)]
    return listing.trained(tokenizer, ends, is_complete=epoch.is_complete)


class CommandScan:
    """`given` are records that the job was given alone, and has trained on for a whole epoch."""

    def __init__(
        self,
        matcher: Matcher,
        epoch: SeenRows,
        spelling: Spelling,
        endings: Endings,
        given: Sequence[int] = (),
    ) -> None:
        self._epoch = epoch
        self._spelling = spelling
        self._endings = endings
        self._notes: list[str] = []
        self.segments = epoch.training.joined()
        self.matches = matcher.matches(self.segments)
        self.fates = fates = Fates(matcher.by_record, self.matches, self.segments, spelling)
        evaluated = (m for m in matcher.matches(epoch.evaluation.joined()) if m.conversation)
        self._evaluated = self._flags(
            [record for m in evaluated if m.conversation for record, _ in m.conversation.owners]
        )
        self._dropped = self._skipped(matcher, given)
        self.known = fates.seen | self._dropped | self._evaluated
        """The records whose fate is known."""
        self._has_answers = epoch.has_labels and any(
            message["role"] in ("assistant", "text")
            for side in fates.all_sides()
            for message in side.conversation.messages
        )
        self._records = fates.records(self._dropped, sorted(endings.turn), self._has_answers)
        rules = [rule for rule in all_rules() if rule.id != "tokenised-as-whole"]
        self.chats = ByShape(rules, int(self.known.sum()))

    def _flags(self, records: Sequence[int]) -> Array:
        flags = np.zeros(len(self.fates.sides), bool)
        flags[list(records)] = True
        return flags

    def _skipped(self, matcher: Matcher, given: Sequence[int]) -> Array:
        """Return whether each record is known not to be trained on."""
        fates = self.fates
        unseen = ~fates.seen & ~self._evaluated
        if self._epoch.is_complete:
            # Each end of a row may hide one short record, by cutting it in two.
            if fates.is_stream and unseen.sum() <= len(self.segments.lengths):
                unseen[list(filter(matcher.may_hide, np.flatnonzero(unseen)))] = False
            return np.asarray(unseen)
        # A sampler may leave out any record, so only those with a reason count.
        flags = self._flags([])
        for record in (record for record in given if unseen[record]):
            for side in fates.sides[record]:
                fates.measure(side)
                flags[record] |= side.length > fates.longest or side.conversation.has_empty_answer
        return flags

    def results(self, base: Result, policy: Policy, are_chats: bool) -> list[Result]:
        total = int(self.known.sum())
        evidence: list[object] = [self._records, self._deliveries(policy)]
        if self._evaluated.any():
            evidence.append(Overlap(self._evaluated & self.fates.seen, is_drawn=False))
        found = [
            result for each in evidence for result in record_findings.of_evidence(each, base, total)
        ]
        has_own_template = self._read_chats(are_chats)
        found = record_findings.with_chats(found, self.chats.tally, base)
        if has_own_template:
            found = [
                replace(r, status="warned", message=r.message + _OWN_TEMPLATE)
                if (r.rule, r.cause) == ("prompt-is-prefix", "other prompt")
                else r
                for r in found
            ]
        is_plain = self._dropped & ~self._records.having(RecordFlag.OVERLONG)
        spared = [
            record
            for record in np.flatnonzero(is_plain).tolist()
            if not self.fates.sides[record][0].conversation.has_empty_answer
        ]
        return record_findings.failed_if_most_teach_nothing(
            found, self.chats.wordless, total, spared
        )

    def _repeated(self) -> list[int]:
        """Return the records that come again, but not to fill up a rank's last batch."""
        is_last = np.isin(self.segments.records, list(self._epoch.last_batches))
        fillers = Counter(match.conversation for match in self.matches if is_last[match.segment])
        if len(self.fates.repeats) > fillers.total():
            fillers.clear()
        return [
            match.owner[0]
            for match in self.fates.repeats
            if match.conversation and self._epoch.is_complete
            if match.occurrence >= len(match.conversation.owners) + fillers[match.conversation]
        ]

    def _deliveries(self, policy: Policy) -> Deliveries:
        counts = Counter(match.segment for match in self.matches)
        is_apart = policy.cross_documents or self._epoch.training.has_dense_mask
        joined = [m.owner[0] for m in self.matches if counts[m.segment] > 1 and not is_apart]
        return Deliveries(
            repeated=self._flags(self._repeated()) if self._epoch.is_complete else None,
            run_together=self._flags(joined),
        )

    def _read_chats(self, are_chats: bool) -> bool:
        """Judge the conversations that are not cut. True if the template is the trainer's own."""
        sides = (side for side in self.fates.all_sides() if not side.is_cut)
        matches = [
            side.matches[0]
            for side in sides
            if len(side.matches) == 1 and side.conversation.messages[1:]
            if not self.fates.is_stream
        ]
        tokenizer = self._spelling.tokenizer
        reader = TrainedChats(
            tokenizer, self._endings, self.segments, matches, are_chats, self._has_answers
        )
        known: dict[Hashable, int] = {}
        shapes = [known.setdefault(reader.shape_of(match), len(known)) for match in matches]
        numbers = np.array([match.owner[0] for match in matches], int)
        self.chats.judge(np.array(shapes, int), numbers, lambda at: [reader.read(matches[at])])
        if reader.masking == "prompt":
            self._notes.append("Only the last answer of each conversation is trained on.")
        return reader.has_own_template

    def what_is_trained(self, **fields: Any) -> Trained:
        listing = Listing()
        sides = [side for side in self.fates.all_sides() if side.matches]
        matches = [match for side in sides for match in side.in_order]
        parts = documents_of(matches, self.segments, [])
        whole = replace(
            parts,
            lengths=np.array([side.kept for side in sides]),
            records=np.array([side.record for side in sides]),
        )
        signs = ["+-"[side.matches[0].owner[1]] for side in sides]
        listing.add(whole, signs if self._records.pairs else None)
        for use, side in zip(listing.uses, sides, strict=False):
            lost = (side.length - side.kept) * side.is_cut
            use.cut = (lost, 0) if side.loses_start else (0, lost)
        by_name = {use.name: use for use in listing.uses}
        listing.uses += [by_name[name] for r in self._repeated() if (name := str(r + 1)) in by_name]
        return listing.trained(
            self._spelling.tokenizer,
            self._endings.turn,
            is_complete=self._epoch.is_complete,
            tokens=len(whole.tokens),
            labels=int(whole.labelled.sum()),
            **fields,
        )

    def summary(self) -> DataSummary:
        strangers = [match for match in self.matches if not match.conversation]
        lengths = Counter(match.stop - match.start for match in strangers)
        is_counted = self.fates.seen | self._dropped
        lengths.update(s.length for s in self.fates.all_sides() if is_counted[s.record])
        once = [*strangers, *(m for s in self.fates.all_sides() for m in s.matches)]
        counted = documents_of(once, self.segments, [])
        summary = totals_of(self._epoch, counted, lengths, self._records.policy.limit)
        largest = summary.largest_batch
        assert largest is not None
        held = {
            match.owner[0] + 1
            for match in self.matches
            if match.conversation and self.segments.records[match.segment] == largest.number - 1
        }
        notes = list(self._notes)
        if strangers:
            part = share(len(strangers), len(self.matches))
            notes.append(f"{len(strangers):,} documents ({part}) are no record of --data.")
        if held_out := int((self._evaluated & ~self.fates.seen).sum()):
            notes.append(f"The job holds {held_out:,} records out, to evaluate on.")
        return replace(
            summary,
            records=len(self.known),
            seen=int(self.known.sum()),
            largest_batch=replace(largest, records=tuple(sorted(held))),
            roles=trained_by_role(once, self.segments) if self._epoch.has_labels else {},
            notes=tuple(notes),
        )

    def views(self, record: int, note: str, shown: int) -> Iterator[View]:
        sides = self.fates.sides[record]
        for index, side in enumerate(sides):
            name = f", {('chosen', 'rejected')[index]}" if sides[1:] else ""
            title = f"Record {record + 1}{name}{note}"
            if not side.matches and not self._dropped[record]:
                why = "is only evaluated" if self._evaluated[record] else "was not seen"
                yield View(title=f"{title} {why}", spans=())
                continue
            tokens, roles = map(np.concatenate, zip(*self._stretches(side), strict=True))
            yield View(
                title=title, spans=views.spans_of(self._spelling.tokenizer, tokens, roles, shown)
            )

    def _stretches(self, side: RecordSide) -> Iterator[tuple[Array, Array]]:
        """Yield the side's tokens in order with their roles, what was lost at its own place."""

        def kept(start: int, stop: int) -> tuple[Array, Array]:
            is_trained = self.segments.labelled[start:stop]
            return self.segments.tokens[start:stop], np.where(
                is_trained, views.TRAINED, views.CONTEXT
            )

        def cut(ids: Array) -> tuple[Array, Array]:
            return ids, np.full(len(ids), views.CUT)

        yield cut(np.zeros(0, int))
        if not side.matches:
            yield from (cut(ids) for _, ids in side.lost.values())
        for match in side.in_order:
            at = match.start
            for index, (before, after) in side.lost.items():
                found = match.found[index]
                later = (each.start for each in match.found[index:] if each)
                start = next(later, match.stop) if any(match.found[:index]) or found else at
                stop = found.stop if found else start
                yield from (kept(at, start), cut(before), kept(max(at, start), stop), cut(after))
                at = max(at, stop)
            yield kept(at, match.stop)
