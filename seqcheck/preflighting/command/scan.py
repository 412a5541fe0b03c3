"""Judges the records of a command's job, and gives its totals and views."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from seqcheck.core.chat import Endings
from seqcheck.core.data_summary import DataSummary, View
from seqcheck.core.explain import share
from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.core.result import Result
from seqcheck.core.trained import Trained
from seqcheck.preflighting.command.chats import TrainedChats
from seqcheck.preflighting.command.fates import Fates, RecordSide, documents_of
from seqcheck.preflighting.command.seen_rows import SeenRows
from seqcheck.preflighting.data import record_findings, views
from seqcheck.preflighting.data.shapes import ByShape
from seqcheck.preflighting.data.views import Stretch, cut
from seqcheck.preflighting.listing import Listing, name_of
from seqcheck.preflighting.matching.matcher import Matcher, trained_by_role
from seqcheck.rules.rule import all_rules
from seqcheck.trace.dataset import Deliveries, Overlap, RecordFlag

_OWN_TEMPLATE = (
    "\nThe trainer does not use the tokenizer's chat template. Serve the model with the trainer's, "
    "or save that with the tokenizer."
)


class CommandScan:
    """`given` are records that the job was given alone, and has trained on for a whole epoch."""

    def __init__(
        self,
        matcher: Matcher,
        epoch: SeenRows,
        endings: Endings,
        given: Sequence[int] = (),
    ) -> None:
        self._epoch = epoch
        self._tokenizer = matcher.spelling.tokenizer
        self._endings = endings
        self._notes: list[str] = []
        self.segments = epoch.training.joined()
        self.matches = matcher.matches(self.segments)
        self.fates = fates = Fates(matcher.by_record, self.matches, self.segments, matcher.spelling)
        evaluated = matcher.matches(epoch.evaluation.joined())
        self._evaluated = self._flags([r for m in evaluated for r, _ in m.conversation.owners])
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

    def _flags(self, records: list[int]) -> Array:
        flags = np.zeros(len(self.fates.sides), bool)
        flags[records] = True
        return flags

    def _skipped(self, matcher: Matcher, given: Sequence[int]) -> Array:
        """Return whether each record is known not to be trained on."""
        fates = self.fates
        unseen = ~fates.seen & ~self._evaluated
        if self._epoch.is_complete:
            # Each end of a row may hide one short record, by cutting it in two.
            if fates.is_stream and unseen.sum() <= len(self.segments.lengths):
                unseen[list(filter(matcher.may_hide, np.flatnonzero(unseen).tolist()))] = False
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
            match.record
            for match in self.fates.repeats
            if self._epoch.is_complete
            if match.occurrence >= len(match.conversation.owners) + fillers[match.conversation]
        ]

    def _deliveries(self, policy: Policy) -> Deliveries:
        counts = Counter(match.segment for match in self.matches)
        is_apart = policy.cross_documents or self._epoch.training.has_dense_mask
        joined = [m.record for m in self.matches if counts[m.segment] > 1 and not is_apart]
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
        reader = TrainedChats(
            self._tokenizer, self._endings, self.segments, matches, are_chats, self._has_answers
        )
        numbers = np.array([match.record for match in matches], int)
        self.chats.judge(
            map(reader.shape_of, matches), numbers, lambda at: [reader.read(matches[at])]
        )
        if reader.masking == "prompt":
            self._notes.append("Only the last answer of each conversation is trained on.")
        return reader.has_own_template

    def what_is_trained(self, **fields: Any) -> Trained:
        listing = Listing()
        sides = [side for side in self.fates.all_sides() if side.matches]
        matches = [match for side in sides for match in side.in_order]
        parts = documents_of(matches, self.segments)
        whole = replace(
            parts,
            lengths=np.array([side.kept for side in sides]),
            records=np.array([side.record for side in sides]),
        )
        signs = ["+-"[side.matches[0].owner[1]] for side in sides]
        listing.add(whole, signs if self._records.pairs else ())
        for use, side in zip(listing.uses, sides, strict=False):
            lost = (side.length - side.kept) * side.is_cut
            use.cut = (lost, 0) if side.loses_start else (0, lost)
        by_name = {use.name: use for use in listing.uses}
        listing.uses += [by_name[name] for r in self._repeated() if (name := name_of(r)) in by_name]
        return listing.trained(
            self._tokenizer,
            self._endings.turn,
            is_complete=self._epoch.is_complete,
            tokens=len(whole.tokens),
            labels=int(whole.labelled.sum()),
            **fields,
        )

    def summary(self) -> DataSummary:
        strangers = np.delete(self.segments.lengths, [match.segment for match in self.matches])
        lengths = Counter(strangers.tolist())
        is_counted = self.fates.seen | self._dropped
        lengths.update(s.length for s in self.fates.all_sides() if is_counted[s.record])
        repeats = documents_of(self.fates.repeats, self.segments)
        kept = len(self.segments.tokens) - len(repeats.tokens)
        trained = int(self.segments.labelled.sum() - repeats.labelled.sum())
        totals = self._epoch.training.totals
        summary = totals.summary(lengths, self._records.policy.limit, kept, trained)
        largest = totals.largest
        assert largest is not None
        batches = self.segments.records
        held = {m.record + 1 for m in self.matches if batches[m.segment] == largest.number - 1}
        once = (match for side in self.fates.all_sides() for match in side.matches)
        notes = list(self._notes)
        if strangers.size:
            part = share(len(strangers), len(strangers) + len(self.matches))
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
            stretches = []
            end = note
            if side.matches or self._dropped[record]:
                stretches = list(self._stretches(side))
            else:
                end += " is only evaluated" if self._evaluated[record] else " was not seen"
            which = index if sides[1:] else None
            yield views.of_side(self._tokenizer, record, which, end, stretches, shown)

    def _stretches(self, side: RecordSide) -> Iterator[Stretch]:
        """Yield the side's tokens in order with their roles, what was lost at its own place."""
        kept = partial(views.kept, self.segments)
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
