"""What became of each record, given the documents that were found to be it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.core.policy import Policy
from seqcheck.core.result import group_by
from seqcheck.preflighting.documents import Documents, RecordFlagger
from seqcheck.preflighting.matching.matcher import Match, first_byte
from seqcheck.preflighting.matching.placing import Conversation
from seqcheck.preflighting.matching.spelling import Spelling
from seqcheck.trace.dataset import RecordFlag, Records

_TRAINED = RecordFlag.KEPT | RecordFlag.TRAINED
_SPLIT_SHARE = 0.2
"""If records go on over more than this share of the rows' ends, the rows are cut from a stream."""


@dataclass
class RecordSide:
    """One conversation of one record."""

    record: int
    conversation: Conversation
    matches: Sequence[Match]
    """Its documents, without any that repeat it."""
    lost: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """For each piece that is not whole, the ids that are missing before and after what is kept."""
    length: int = 0
    """Its tokens before any cut. What was never seen is tokenised here, and so is an estimate."""
    is_cut: bool = False

    @property
    def in_order(self) -> list[Match]:
        return sorted(self.matches, key=lambda match: first_byte(match.found))

    @property
    def loses_start(self) -> bool:
        return self.is_cut and first_byte(self.matches[0].found) != (0, 0)

    @property
    def kept(self) -> int:
        return sum(match.length for match in self.matches)


class Fates:
    def __init__(
        self,
        by_record: Sequence[Sequence[Conversation]],
        matches: Sequence[Match],
        segments: Documents,
        spelling: Spelling,
    ) -> None:
        self._segments = segments
        self._spelling = spelling
        by_repeat = group_by(matches, lambda m: m.occurrence >= len(m.conversation.owners))
        self.repeats = by_repeat[True]
        own = group_by(by_repeat[False], lambda match: match.owner)
        self.sides = [
            [
                RecordSide(record, each, own.get((record, side), ()))
                for side, each in enumerate(sides)
            ]
            for record, sides in enumerate(by_record)
        ]
        self.seen = np.array([any(side.matches for side in sides) for sides in self.sides], bool)
        split = sum(len(each) - 1 for each in own.values())
        self.is_stream = split > _SPLIT_SHARE * len(segments.lengths)
        self.longest = max((match.length for match in matches), default=0)
        whole = [match for match in matches if match.is_whole][:2000]
        self._markup = int(median(map(_markup_per_message, whole))) if whole else 0
        tails = Counter(map(self._tail, whole))
        self._usual_tail = max(tails, key=lambda tail: (tails[tail], len(tail)), default=())
        self._lost_anyway = {
            (piece.role, piece.kind)
            for match in matches
            if match.length < 0.9 * self.longest
            for piece, found in match.pieces()
            if not found
        }
        """The kinds of piece that are also missing from documents which have room for them."""
        for side in self.all_sides():
            if side.matches:
                self.measure(side)

    def all_sides(self) -> Iterator[RecordSide]:
        return (side for sides in self.sides for side in sides)

    def _tail(self, match: Match) -> tuple[int, ...]:
        """Return the tokens that follow a document's last piece."""
        last = max(found.stop for found in match.found if found)
        return tuple(self._segments.tokens[last : match.stop].tolist())

    def measure(self, side: RecordSide) -> None:
        """Work out a side's whole length, and whether it was cut."""
        side.length = side.kept
        if not side.matches:
            side.length = self._markup * len(side.conversation.messages)
        elif self.is_stream or side.matches[1:]:
            return
        elif side.matches[0].is_whole:
            tail = self._tail(side.matches[0]) if side.kept == self.longest else self._usual_tail
            side.is_cut = tail != self._usual_tail and tail == self._usual_tail[: len(tail)]
            side.length += side.is_cut * (len(self._usual_tail) - len(tail))
            return
        pieces = side.conversation.pieces
        found = side.matches[0].found if side.matches else [None] * len(pieces)
        for index, (piece, kept) in enumerate(zip(pieces, found, strict=True)):
            if kept and kept.is_whole:
                continue
            text = piece.text.encode(errors="replace").decode()
            backend = self._spelling.tokenizer.backend_tokenizer
            ids = np.array(backend.encode(text, add_special_tokens=False).ids, np.int64)
            if kept:
                stops = np.cumsum(self._spelling.of_tokens(ids)[1])
                is_after = stops > stops[-1] - kept.lost_after
                side.lost[index] = (ids[stops <= kept.lost_before], ids[is_after])
            else:
                side.lost[index] = (ids[:0], ids)
            side.length += sum(map(len, side.lost[index]))
        if side.matches:
            self._note_cut(side)

    def _note_cut(self, side: RecordSide) -> None:
        """A piece may also be missing because the template leaves it out, or changes it."""
        found = side.matches[0].found
        pieces = side.conversation.pieces
        gone = [pieces[index] for index in side.lost if not found[index]]
        is_spoken = any(p.role in ("user", "assistant") and p.kind == "content" for p in gone)
        is_explained = all((piece.role, piece.kind) in self._lost_anyway for piece in gone)
        side.is_cut = len(gone) < len(side.lost) or (
            side.length > self.longest and (is_spoken or not found[-1]) and not is_explained
        )
        if side.is_cut and not (found[-1] and not found[-1].lost_after) and not self._ends(side):
            side.length += len(self._usual_tail)

    def _ends(self, side: RecordSide) -> bool:
        stop = side.matches[0].stop
        tail = self._segments.tokens[max(stop - len(self._usual_tail), 0) : stop]
        return tuple(tail.tolist()) == self._usual_tail

    @property
    def keeps_end(self) -> bool:
        cut = [side.loses_start for side in self.all_sides() if side.is_cut]
        return 2 * sum(cut) > len(cut)

    def records(self, dropped: Array, ends: list[int], has_answers: bool) -> Records:
        """Return every record's flags. `dropped` are the records that the job is known to skip."""
        for record in np.flatnonzero(dropped).tolist():
            for side in self.sides[record]:
                self.measure(side)
        overlong = [
            side.record
            for side in self.all_sides()
            if side.is_cut or (not side.matches and side.length > self.longest)
        ]
        records = Records(
            flags=np.where(self.seen | dropped, 0, _TRAINED.value).astype(np.uint16),
            policy=Policy(
                max_length=max(self.longest, 1) if overlong else None,
                truncation_mode="keep_end" if self.keeps_end else "keep_start",
                cross_documents=self.is_stream,
            ),
            knows_ends=bool(ends) and has_answers,
            is_limit_inferred=True,
        )
        flagger = RecordFlagger(records, self._spelling.tokenizer, ends)
        flagger.put(RecordFlag.OVERLONG, overlong)
        self._flag_documents(flagger)
        pairs = [sides for sides in self.sides if sides[1:]]
        for chosen, rejected in pairs:
            if chosen.conversation is rejected.conversation:
                if self.seen[chosen.record]:
                    flagger.put(RecordFlag.SAME_SIDES, [chosen.record])
            elif chosen.is_cut and self._tokens(chosen) == self._tokens(rejected):
                flagger.put(RecordFlag.EQUAL_SIDES, [chosen.record])
        return replace(records, pairs=bool(pairs))

    def _tokens(self, side: RecordSide) -> list[int]:
        return [t for m in side.matches for t in self._segments.tokens[m.start : m.stop].tolist()]

    def _flag_documents(self, flagger: RecordFlagger) -> None:
        edges = set(self._segments.stops.tolist()) if self.is_stream else set()
        judged: list[Match] = []
        parted = []
        for side in self.all_sides():
            if not side.matches:
                continue
            last = side.in_order[-1]
            is_parted = self.is_stream or len(side.matches) > 1
            if is_parted:
                parted.append(side.record)
            # A row's end may fall anywhere before a record's end token.
            has_its_end = (
                last.found[-1] and not last.found[-1].lost_after and last.stop not in edges
            )
            if has_its_end or not is_parted:
                judged.append(last)
        flagger.put(_TRAINED, parted)
        flagger.as_trained(documents_of(judged, self._segments))
        # What is left of a cut record may end in an earlier turn's end token.
        unended = [
            side.record
            for side in self.all_sides()
            if side.is_cut
            and (
                flagger.records.flags[side.record] & RecordFlag.NO_END
                or not side.matches[0].found[-1]
            )
        ]
        flagger.put(RecordFlag.END_TRUNCATED, unended)


def documents_of(matches: Sequence[Match], segments: Documents) -> Documents:
    starts = np.array([match.start for match in matches], np.int64)
    lengths = np.array([match.length for match in matches], np.int64)
    return segments.taken(starts, lengths, np.array([m.record for m in matches], np.int64))


def _markup_per_message(match: Match) -> float:
    own = sum(found.stop - found.start for found in match.found if found)
    return (match.length - own) / len(match.conversation.messages)
