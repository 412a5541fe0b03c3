"""More of `training-unchanged`: how each record is trained otherwise."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest

from seqcheck.core import trained as form
from seqcheck.core.explain import plural
from seqcheck.core.result import Line, group_by
from seqcheck.core.trained import BeforeAndAfter, Stretch, Trained, TrainedRecord
from seqcheck.rules.paired_records import Pairing
from seqcheck.rules.violation import Violation, Violations
from seqcheck.trace.table import lines

_Pair = tuple[TrainedRecord | None, TrainedRecord | None]
_COLUMNS = 7
_ENDS = {
    form.END: "an end token that is trained on",
    form.MASKED_END: "an end token that is not trained on",
    "": "no end token",
}
_CUTS = {
    (False, False): "all",
    (False, True): "the start",
    (True, False): "the end",
    (True, True): "the middle",
}
"""The part of a record that is kept, by whether its start and its end are cut."""


def changes_in_records(both: BeforeAndAfter, pairing: Pairing, is_alike: bool) -> Violations:
    old = both.old
    new = both.new
    comparer = _Comparer(old, new, is_alike, _starts_stay(pairing))
    changes: list[tuple[str, str, _Pair]] = []
    changes += [(*change, pair) for pair in pairing.pairs for change in comparer.changes(*pair)]
    if old.is_complete and new.is_complete:
        gone = "Some records are no longer trained on"
        added = "Further records are trained on"
        changes += [("records gone", gone, (one, None)) for one in pairing.gone]
        changes += [("records added", added, (None, one)) for one in pairing.added]
    for cause, own in group_by(changes, lambda change: change[0]).items():
        _, sentence, pair = min(own, key=lambda change: _size(change[2]))
        yield _in_records(both, cause, sentence, pair, len(own))
    if not changes and old.rest != new.rest:
        message = "Records past those that are listed are trained otherwise."
        yield Violation("later records", f"{message} Labels: {_shares(old, new)}.")


def _starts_stay(pairing: Pairing) -> bool:
    return 2 * sum(a.marks[:1] == b.marks[:1] for a, b in pairing.pairs) > len(pairing.pairs)


def weight_tolerance(old: Trained, new: Trained) -> float:
    """Return how far weights may differ by rounding, in the run and as they are written down."""
    return 0.11 if old.is_half or new.is_half else 0.015


def _shares(old: Trained, new: Trained) -> str:
    before, now = (each.labels / max(each.tokens, 1) for each in (old, new))
    digits = 0 if abs(before - now) > 0.02 else 1
    return f"{before:.{digits}%} of tokens, and now {now:.{digits}%}"


def _ending(record: TrainedRecord) -> str:
    return next((each.role for each in record.stretches if each.role in _ENDS), "")


def _body(record: TrainedRecord) -> list[Stretch]:
    """Return the stretches that are kept, up to the end token, without their weights."""
    found = []
    for each in record.stretches:
        if each.role in _ENDS:
            break
        if each.role != form.CUT:
            found.append(each._replace(weight=""))
    return found


def _trains_its_start(record: TrainedRecord) -> bool:
    """The first token of a document is never a label."""
    first, *others = _body(record) or [Stretch(0, form.CONTEXT)]
    return first.role != form.CONTEXT or (first.tokens == 1 and bool(others))


def weights_of(record: TrainedRecord) -> list[str]:
    weights = (each.weight for each in record.stretches if each.weight not in ("", "?"))
    return [weight for weight, _ in groupby(weights)]


@dataclass
class _Comparer:
    old: Trained
    new: Trained
    is_alike: bool
    """Each step holds the same records in both."""
    starts_stay: bool
    """Most documents begin with the tokens that they began with."""

    def __post_init__(self) -> None:
        sides = (self.old, self.new)
        self._longest = [max((r.kept for r in each.parsed_records), default=0) for each in sides]
        self._some_end = [any(map(_ending, each.parsed_records)) for each in sides]
        self._most_are_full = any(
            3 * sum(record.kept == most for record in each.parsed_records) > len(each.records)
            for each, most in zip(sides, self._longest, strict=True)
        )
        self._same_labels = [s[:2] for s in self.old.parsed_steps] == [
            s[:2] for s in self.new.parsed_steps
        ]

    def changes(self, one: TrainedRecord, other: TrainedRecord) -> Iterator[tuple[str, str]]:
        """Yield the cause and the sentence of each change in one record."""
        if one == other:
            return
        times = len(one.steps), len(other.steps)
        if times[0] != times[1] and self.old.is_complete and self.new.is_complete:
            yield (
                "epochs",
                f"A record was trained on {plural(times[0], 'time')}, and now {times[1]}",
            )
        if cut := self._cut(one, other):
            yield "truncation", cut
            return
        if _ending(one) != _ending(other):
            was, now = (_ENDS[_ending(each)] for each in (one, other))
            sentence = f"Records had {was}, and now have {now}"
            yield "end token", sentence if _ending(other) else "The end token is gone"
        elif one.ending != other.ending:
            yield "end token", "Records end in other tokens"
        if one.body != other.body:
            sizes = [one.kept, other.kept]
            count = ": {} tokens, and now {}".format(*sizes) if sizes[0] != sizes[1] else ""
            yield "tokens", f"Records have other tokens{count}"
        yield from self._labels(one, other)
        yield from self._weighing(one, other)

    def _cut(self, one: TrainedRecord, other: TrainedRecord) -> str:
        pair = (one, other)
        if one.body == other.body:
            # A limit may fall on the end token alone, or on what follows that.
            is_cut = [self._is_cut_at_its_end(pair, side) for side in (0, 1)]
            if one.stretches[0].role == form.CUT:
                return ""
            was, now = (_CUTS[False, cut] for cut in is_cut)
        elif one.name == form.UNNAMED:
            was, now = self._cuts_of_documents(one, other)
        else:
            edges = ((each.stretches[0], each.stretches[-1]) for each in (one, other))
            was, now = (_CUTS[a.role == form.CUT, b.role == form.CUT] for a, b in edges)
        if was != now:
            return f"Of long records, {was} was kept, and now {now} is"
        is_resized = was != "all" and one.kept != other.kept
        return (
            f"Of long records, {one.kept} tokens were kept, and now {other.kept} are" * is_resized
        )

    def _is_cut_at_its_end(self, pair: tuple[TrainedRecord, TrainedRecord], side: int) -> bool:
        record = pair[side]
        is_at_the_limit = record.kept == self._longest[side] < pair[1 - side].kept
        lacks_its_end = self._some_end[side] and not _ending(record)
        return record.count(form.CUT) > 0 or (is_at_the_limit and lacks_its_end)

    def _cuts_of_documents(self, one: TrainedRecord, other: TrainedRecord) -> tuple[str, str]:
        """Infer the kept parts, where no record says what the whole is.

        A document's end is cut if it has no end token, and none is longer. Of two that begin
        differently, though most do not, the start is cut from the one that has its end.
        """
        pair = (one, other)
        is_full = [each.kept == most for each, most in zip(pair, self._longest, strict=True)]
        lacks_end = [full and not _ending(each) for each, full in zip(pair, is_full, strict=True)]
        has_same_tail = one.marks[1] == other.marks[1]
        is_moved = one.marks[0] != other.marks[0]
        is_moved &= self.starts_stay or (has_same_tail and self._most_are_full)
        lacks_start = [is_moved and not lacks for lacks in lacks_end]
        if all(lacks_start):
            lacks_start = [has_same_tail and each.kept < max(one.kept, other.kept) for each in pair]
        was, now = (_CUTS[cut] for cut in zip(lacks_start, lacks_end, strict=True))
        return (was, now) if any(self._some_end) else ("all", "all")

    def _labels(self, one: TrainedRecord, other: TrainedRecord) -> Iterator[tuple[str, str]]:
        shares = _shares(self.old, self.new)
        bodies = [_body(one), _body(other)]
        labels = [each.count(*form.LABELS) for each in (one, other)]
        patterns = [[each.role for each in body] for body in bodies]
        if _trains_its_start(one) != _trains_its_start(other):
            how = "now" if _trains_its_start(other) else "no longer"
            yield "prompts", f"Prompts are {how} trained: {shares}"
        elif (form.MISLABELLED in patterns[0]) != (form.MISLABELLED in patterns[1]):
            yield "labels", "Positions are trained on other tokens than before"
        elif bodies[0] != bodies[1] if one.body == other.body else patterns[0] != patterns[1]:
            yield "spans", f"Other parts of records are trained: {shares}"
        elif one.key == other.key and _ending(one) == _ending(other) and labels[0] != labels[1]:
            yield "spans", f"What follows the end token is trained otherwise: {shares}"

    def _weighing(self, one: TrainedRecord, other: TrainedRecord) -> Iterator[tuple[str, str]]:
        before = weights_of(one)
        now = weights_of(other)
        if not before or not now:
            return
        is_told = [not {"+", "-"} & {*own} for own in (before, now)]
        if before[0].startswith("-") != now[0].startswith("-"):
            yield "signs", "What was made likelier is now made less likely, or the reverse"
        elif self.is_alike and is_told[0] != is_told[1]:
            how = "now differ" if is_told[0] else "no longer differ"
            yield "weights", f"The weights of a record's labels {how} from token to token"
        elif self.is_alike and all(is_told):
            # With other labels in a step, weights that are uneven on both sides move by themselves.
            is_comparable = self._same_labels or {*before} == {"1"} or {*now} == {"1"}
            count = max(len(before), len(now))
            sides = (
                [*map(float, own), *[float(own[-1])] * (count - len(own))] for own in (before, now)
            )
            a, b = max(zip(*sides, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
            if is_comparable and not math.isclose(
                a, b, rel_tol=weight_tolerance(self.old, self.new)
            ):
                sentence = f"{a:g} times the mean, and now {b:g}"
                yield "weights", f"Labels weigh otherwise within their step: {sentence}"


def _size(pair: _Pair) -> int:
    return sum(each.tokens for record in pair if record for each in record.stretches)


def _in_records(
    both: BeforeAndAfter, cause: str, sentence: str, pair: _Pair, count: int
) -> Violation:
    total = max(len(both.old.records), len(both.new.records))
    record = pair[0] or pair[1]
    assert record is not None
    name = "" if record.name == form.UNNAMED else f" is {record.name}"
    noun = "document" if record.name == form.UNNAMED else "record"
    text = [f"{sentence}.", f"That is in {count:,} of {plural(total, noun)}. The smallest{name}:"]
    for side, each in zip(("before", "now"), pair, strict=True):
        text.append(f"{side}: {each.spelt[:400] if each else 'not trained on'}")
    if cause == "epochs":
        return Violation(cause, f"{text[0]}\nThat is in {count:,} of {plural(total, noun)}.")
    return Violation(cause, "\n".join(text), _table(both, pair, cause), size=_size(pair))


def _cells(record: TrainedRecord | None, words: dict[str, str]) -> list[tuple[str, str]]:
    """Return each token's word and role."""
    if record is None:
        return []
    known = iter(words.get(record.key, "").split("\t"))
    return [
        (
            "." if each.role == form.CUT else next(known, "") or ".",
            f"{each.role} {each.weight and 'x'}{each.weight}".strip(),
        )
        for each in record.stretches
        for _ in range(min(each.tokens, 100_000))
    ]


def _table(both: BeforeAndAfter, pair: _Pair, cause: str) -> tuple[Line, ...]:
    """Return the record token by token, around the difference."""
    words = both.new.words | both.old.words
    sides = [_cells(record, words) for record in pair]
    columns = list(zip_longest(*sides, fillvalue=("", "")))
    differing = [
        at
        for at, (a, b) in enumerate(columns)
        if a[1].split()[:1] != b[1].split()[:1] or (a[0] != b[0] and "." not in (a[0], b[0]))
    ]
    differing = differing or [at for at, (a, b) in enumerate(columns) if a[1] != b[1]]
    focus = (max if cause == "end token" else min)(differing, default=0)
    first = max(min(focus - 3, len(columns) - _COLUMNS), 0)
    shown = range(first, min(first + _COLUMNS, len(columns)))
    table: dict[str, Sequence[object]] = {"position": shown}
    for side, (token, role) in enumerate((("token before", "was"), ("token now", "is"))):
        if any(columns[at][side][0] not in ("", ".") for at in shown):
            table[token] = [columns[at][side][0].replace(" ", "·") for at in shown]
        table[role] = [columns[at][side][1] or "-" for at in shown]
    return lines(table, [at - shown.start for at in differing if at in shown])
