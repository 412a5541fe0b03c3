"""Splits rows of tokens into documents, and says which record each is."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice, pairwise
from operator import itemgetter
from statistics import mean

import numpy as np

from seqcheck.core.chat import USUAL_ROLES, Piece
from seqcheck.core.observation import Array
from seqcheck.preflighting.documents import Documents, sums_before
from seqcheck.preflighting.matching.anchors import WINDOW, Anchors
from seqcheck.preflighting.matching.messages import (
    Columns,
    Record,
    named_columns,
    sides_of,
    tools_of,
)
from seqcheck.preflighting.matching.placing import Conversation, Found, Placement, RowText
from seqcheck.preflighting.matching.spelling import Spelling

_CHUNK = 1 << 17
"""The tokens that are searched at once."""
_TO_LEARN_FROM = 100
_BY_CHANCE = 2
_Hit = tuple[int, int, int]
"""A place in the text, the piece whose window stands there, and that window's offset in it."""
_Seen = Counter[tuple[Conversation, int, int]]
"""How many documents have begun at each place of a conversation."""


@dataclass
class Match:
    """One document that is a record's. Its places count tokens, over all the segments."""

    start: int
    stop: int
    segment: int
    conversation: Conversation
    found: Sequence[Found | None]
    """For each piece of the conversation, its tokens."""
    is_whole: bool
    occurrence: int = 0
    """How many earlier documents held the same part of the conversation."""

    @property
    def owner(self) -> tuple[int, int]:
        """Its record and side. Records of the same text take their documents in turn."""
        owners = self.conversation.owners
        return owners[self.occurrence % len(owners)]

    @property
    def record(self) -> int:
        return self.owner[0]

    @property
    def length(self) -> int:
        return self.stop - self.start

    def pieces(self) -> Iterator[tuple[Piece, Found | None]]:
        return zip(self.conversation.pieces, self.found, strict=True)


class Matcher:
    """`ends` are the ids that end a turn."""

    def __init__(
        self, records: Iterable[Record], columns: Columns, spelling: Spelling, ends: Collection[int]
    ) -> None:
        self.spelling = spelling
        self._ends = list(ends)
        known: dict[str, Conversation] = {}
        self.by_record: list[list[Conversation]] = []
        for number, record in enumerate(records):
            tools = tools_of(record)
            own = []
            for side, messages in enumerate(sides_of(record, columns)):
                if (key := repr((messages, tools))) not in known:
                    known[key] = Conversation(messages, tools, spelling)
                known[key].owners.append((number, side))
                own.append(known[key])
            self.by_record.append(own)
        self.conversations = list(known.values())
        self.anchors = Anchors([each.texts for each in self.conversations])
        self._counts = dict(zip(self.conversations, self.anchors.counts, strict=True))

    def may_hide(self, record: int) -> bool:
        """True if one cut could pass through all the anchors of a record. Two may overlap."""
        return self._counts[self.by_record[record][0]] <= 2

    def matches(self, segments: Documents) -> list[Match]:
        """Return the documents in order. Those of a segment fill it, if it has any."""
        stops = segments.stops
        edges = sums_before(segments.lengths)
        cuts = np.unique([0, *stops.searchsorted(range(_CHUNK, edges[-1], _CHUNK)), len(stops)])
        seen: _Seen = Counter()
        matches = []
        for first, last in pairwise(cuts.tolist()):
            for match in self._in_chunk(segments, edges[first : last + 1], first, seen):
                key = (match.conversation, *first_byte(match.found))
                match.occurrence = seen[key]
                seen[key] += 1
                matches.append(match)
        return matches

    def _in_chunk(
        self,
        segments: Documents,
        edges: Array,
        first: int,
        seen: _Seen,
    ) -> Iterator[Match]:
        base = int(edges[0])
        part = slice(base, edges[-1])
        text = RowText(segments.tokens[part], segments.labelled[part], self.spelling)
        byte_edges = text.token_starts[edges - base]
        hits = self.anchors.hits_in(text.data)
        within = byte_edges.searchsorted(hits.places, "right") - 1
        order = np.lexsort((hits.places, hits.texts, within))
        columns = (within, hits.texts, hits.places, hits.pieces, hits.offsets)
        rows = zip(*(column[order].tolist() for column in columns), strict=True)
        by_segment = {index: list(own) for index, own in groupby(rows, itemgetter(0))}
        bounds = zip(pairwise(edges.tolist()), pairwise(byte_edges.tolist()), strict=True)
        for index, ((start, stop), (low, high)) in enumerate(bounds):
            candidates = [
                (self.conversations[number], [hit[2:] for hit in own])
                for number, own in groupby(by_segment.get(index, ()), itemgetter(1))
            ]
            own = []
            for placement in _placements(text, candidates, low, high, seen, self._counts):
                found = [each and _in_tokens(each, text, base) for each in placement.found]
                whole = placement.is_whole
                own.append(Match(start, stop, first + index, placement.conversation, found, whole))
            for one, other in pairwise(own):
                one.stop = other.start = self._boundary(segments, one, other)
            yield from own

    def _boundary(self, segments: Documents, one: Match, other: Match) -> int:
        """Return where one document ends, among the template's tokens that lead to the next."""
        low = max(each.stop for each in one.found if each)
        high = max(min(each.start for each in other.found if each), low)
        trained = np.flatnonzero(segments.labelled[low:high])
        ends = np.flatnonzero(np.isin(segments.tokens[low:high], self._ends))
        if trained.size and not segments.labelled[high - 1]:
            edge = low + trained[-1] + 1
        elif ends.size:
            # Each empty message at the record's end has an end token of its own.
            empty = len(one.conversation.messages) - 1 - one.conversation.pieces[-1].message
            last = min(empty, len(ends) - 1)
            while last + 1 < len(ends) and ends[last + 1] == ends[last] + 1:
                last += 1
            edge = low + ends[last] + 1
        else:
            edge = low
        while edge < high and not self.spelling.of_token(int(segments.tokens[edge])):
            edge += 1
        return int(edge)


def first_byte(found: Sequence[Found | None]) -> tuple[int, int]:
    """Return the first piece that was found, and how much of its start is missing."""
    return next((index, each.lost_before) for index, each in enumerate(found) if each)


def _in_tokens(found: Found, text: RowText, base: int) -> Found:
    start = base + text.token_at[found.start]
    return Found(start, base + text.token_at[found.stop - 1] + 1, *found[2:])


def _placements(
    text: RowText,
    candidates: list[tuple[Conversation, list[_Hit]]],
    low: int,
    high: int,
    seen: _Seen,
    anchors: Mapping[Conversation, int],
) -> list[Placement]:
    """Return the conversations that explain most of a segment, side by side and in order.

    `anchors` says how many each has.
    """
    options = []
    explained: list[tuple[int, int]] = []
    for conversation, hits in sorted(candidates, key=lambda each: -len(each[1])):
        # In repetitive text, many records have a window by chance inside another's whole text.
        if len(hits) <= _BY_CHANCE < anchors[conversation]:
            hits = [hit for hit in hits if not any(a <= hit[0] < b for a, b in explained)]
        index = 0
        while index < len(hits):
            at, piece, offset = hits[index]
            index += 1
            if placement := text.placed(conversation, piece, offset, at, low, high):
                options.append((placement, piece, offset, at))
                anchor = placement.found[piece]
                assert anchor is not None
                if placement.is_whole:
                    explained.append((placement.start, placement.stop))
                past = placement.stop if placement.is_whole else anchor.stop
                index = bisect_left(hits, (past,), index)

    def worth(option: tuple[Placement, int, int, int]) -> tuple[int, bool, int]:
        placement = option[0]
        uses = seen[placement.conversation, *first_byte(placement.found)]
        # A few bytes may be found by chance, so they do not make a part worth more than a whole.
        chance = 0 if placement.is_whole else sum(map(_is_short, filter(None, placement.found))) * 8
        return (
            placement.size - chance,
            placement.is_whole,
            len(placement.conversation.owners) - uses,
        )

    taken: list[Placement] = []
    for placement, piece, offset, at in sorted(options, key=worth, reverse=True):
        if any(each.start <= at < each.stop for each in taken):
            continue
        free_low = max((each.stop for each in taken if each.stop <= at), default=low)
        free_high = min((each.start for each in taken if each.start > at), default=high)
        if placement.start < free_low or placement.stop > free_high:
            placement = text.placed(placement.conversation, piece, offset, at, free_low, free_high)
        if placement and _is_credible(placement, low, high, bool(taken)):
            taken.append(placement)
    return sorted(taken, key=lambda placement: placement.start)


def _is_short(found: Found) -> bool:
    return found.stop - found.start < 8


def _is_credible(placement: Placement, low: int, high: int, has_neighbours: bool) -> bool:
    """False if it may be a phrase that stands in a template, or in another record, by chance."""
    if placement.is_whole:
        return placement.size > 3 or not has_neighbours
    at_an_edge = placement.start == low or placement.stop == high
    is_most = 2 * placement.size > placement.conversation.size
    has_whole_piece = any(f and f.is_whole and f.stop - f.start >= WINDOW for f in placement.found)
    return at_an_edge or is_most or has_whole_piece or 3 * placement.size > high - low


def columns_of(records: Sequence[Record], segments: Documents, spelling: Spelling) -> Columns:
    """Return the columns that the trainer uses, by their names or else by what its rows hold."""
    if (named := named_columns(records[0])) is not None:
        return named
    names = [name for name, value in records[0].items() if isinstance(value, str)]
    if len(names) < 2:
        return dict.fromkeys(names, "text")
    texts = [[spelling.of_text(str(each[name] or "")) for name in names] for each in records]
    anchors = Anchors([list(filter(None, own)) for own in texts])
    uses: dict[str, list[tuple[int, bool] | None]] = {name: [] for name in names}
    for start, stop in islice(zip(segments.starts, segments.stops, strict=True), _TO_LEARN_FROM):
        labelled = segments.labelled[start:stop]
        row = RowText(segments.tokens[start:stop], labelled, spelling)
        hits = anchors.hits_in(row.data)
        if not hits.texts.size:
            continue
        for name, text in zip(names, texts[np.bincount(hits.texts).argmax()], strict=True):
            # A short answer may stand in its prompt too, and comes last.
            at = row.data.find(text[:WINDOW]) if len(text) > 8 else row.data.rfind(text)
            if text:
                last = at + min(len(text), WINDOW) - 1
                uses[name].append((at, labelled[row.token_at[last]]) if at >= 0 else None)
    found = {name: list(filter(None, own)) for name, own in uses.items()}
    used = [name for name in names if len(found[name]) > 0.8 * len(uses[name])]
    used.sort(key=lambda name: mean(at for at, _ in found[name]))
    if len(used) < 2:
        return dict.fromkeys(used or names[:1], "text")
    trained = [name for name in used if mean(int(on) for _, on in found[name]) > 0.5]
    answers = trained if 0 < len(trained) < len(used) else used[-1:]
    return {name: "assistant" if name in answers else "user" for name in used}


def trained_by_role(matches: Iterable[Match], segments: Documents) -> dict[str, int]:
    """Count the trained tokens of each role's text, and those that the template adds."""
    trained = sums_before(segments.labelled).data
    counts: Counter[str] = Counter()
    for match in matches:
        counts["template"] += trained[match.stop] - trained[match.start]
        for piece, found in match.pieces():
            own = trained[found.stop] - trained[found.start] if found else 0
            role = piece.role or "system"  # A tool's definition has none.
            counts[role if role in (*USUAL_ROLES, "text") else "other"] += own
            counts["template"] -= own
    return {role: count for role, count in counts.most_common() if count > 0}
