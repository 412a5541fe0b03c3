"""The rule that a job trains what it trained before. Each kind of change is one violation."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise, zip_longest
from statistics import median, mode

from seqcheck.core import trained as form
from seqcheck.core.explain import plural
from seqcheck.core.result import Line, group_by
from seqcheck.core.spec import Observes
from seqcheck.core.trained import BeforeAndAfter, Stretch, Trained, TrainedRecord
from seqcheck.rules.paired_records import Pairing, paired
from seqcheck.rules.rule import rule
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


# It needs two runs, and so takes no part in the search.
@rule(form.RULE, "contract", reads=Observes(0))
def training_unchanged(both: BeforeAndAfter) -> Violations:
    """A job trains what it did in its snapshot, or in the older of two reports.

    Most upgrades break no rule, and change a default. Each record's kept tokens, labels and weights
    are compared, with what a token sees, the records in each step and the size of the gradient.
    Padding and packing that keep all of those are no change.
    """
    old = both.old
    new = both.new
    pairing = paired(old.parsed_records, new.parsed_records)
    is_in_order = all(one.steps[0] == other.steps[0] for one, other in pairing.pairs)
    is_alike = is_in_order and not pairing.gone and not pairing.added
    if _are_regrouped(old, new):
        message = (
            f"The same tokens make {len(new.records):,} documents, and made {len(old.records):,}. "
            "Documents are joined or split, or their positions no longer tell them apart."
        )
        yield Violation("documents", message)
    else:
        yield from _of_records(both, pairing, is_alike)
        yield from _of_steps(both, pairing)
    if old.attention and new.attention and old.attention != new.attention:
        message = f"A token saw {old.attention}, and now sees {new.attention}."
        yield Violation("attention", message)
    yield from _of_smoothing(both)
    yield from _of_gradient(both, is_alike)
    if not is_alike and _is_even(old) != _is_even(new) and None not in map(_is_even, (old, new)):
        how = ("differently", "the same") if _is_even(new) else ("the same", "differently")
        yield Violation("weights", "The labels of a step weighed {}, and now {}.".format(*how))
    if moved := [
        name for name in old.defaults if new.defaults.get(name, "") not in ("", old.defaults[name])
    ]:
        listed = (f"{name} from {old.defaults[name]} to {new.defaults[name]}" for name in moved)
        yield Violation("defaults", f"The library's defaults moved: {'; '.join(listed)}.")


def _are_regrouped(old: Trained, new: Trained) -> bool:
    counts = sorted(len(each.records) for each in (old, new))
    is_unnamed = any(record.name == form.UNNAMED for record in old.parsed_records[:1])
    has_same_tokens = math.isclose(old.tokens, new.tokens, rel_tol=0.02) and not old.rest + new.rest
    return is_unnamed and has_same_tokens and counts[0] < 0.8 * counts[1]


def _of_records(both: BeforeAndAfter, pairing: Pairing, is_alike: bool) -> Violations:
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


def _of_smoothing(both: BeforeAndAfter) -> Violations:
    for old, new in zip(both.old.parsed_steps, both.new.parsed_steps, strict=False):
        before = old.smoothing
        now = new.smoothing
        if before is not None and now is not None and abs(before - now) > 0.015:
            yield Violation("smoothing", f"Label smoothing was {before:g}, and is now {now:g}.")


def _starts_stay(pairing: Pairing) -> bool:
    return 2 * sum(a.marks[:1] == b.marks[:1] for a, b in pairing.pairs) > len(pairing.pairs)


def _tolerance(old: Trained, new: Trained) -> float:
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


def _weights(record: TrainedRecord) -> list[str]:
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
            gone = "The end token is gone: " if not _ending(other) else ""
            yield "end token", f"{gone}{'r' if gone else 'R'}ecords had {was}, and now have {now}"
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
            is_cut = [
                each.count(form.CUT) > 0
                or (
                    not _ending(each)
                    and each.kept == most < max(one.kept, other.kept)
                    and self._some_end[side]
                )
                for side, (each, most) in enumerate(zip(pair, self._longest, strict=True))
            ]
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
        before = _weights(one)
        now = _weights(other)
        if not before or not now:
            return
        if before[0].startswith("-") != now[0].startswith("-"):
            yield "signs", "What was made likelier is now made less likely, or the reverse"
        elif self.is_alike and not {"+", "-"} & {*before, *now}:
            # With other labels in a step, weights that are uneven on both sides move by themselves.
            is_comparable = self._same_labels or {*before} == {"1"} or {*now} == {"1"}
            count = max(len(before), len(now))
            sides = (
                [*map(float, own), *[float(own[-1])] * (count - len(own))] for own in (before, now)
            )
            a, b = max(zip(*sides, strict=True), key=lambda pair: abs(pair[0] - pair[1]))
            if is_comparable and not math.isclose(a, b, rel_tol=_tolerance(self.old, self.new)):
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


def _of_steps(both: BeforeAndAfter, pairing: Pairing) -> Violations:
    sides = (both.old, both.new)
    if not all(each.steps and any(r.steps[0] for r in each.parsed_records) for each in sides):
        return
    sizes = [[step.records for step in each.parsed_steps] for each in sides]
    usual = list(map(mode, sizes))
    is_stopped = not (both.old.is_complete and both.new.is_complete)
    is_fixed = all(
        own[:-1].count(size) >= 0.7 * len(own[:-1]) for own, size in zip(sizes, usual, strict=True)
    )
    means = [sum(own) / len(own) for own in sizes]
    places = sorted((one.steps[0], other.steps[0]) for one, other in pairing.pairs)
    # A record that comes or goes moves the later ones, and leaves their order as it was.
    is_in_order = all(one[1] <= other[1] for one, other in pairwise(places))
    is_shifted = bool(pairing.gone or pairing.added)
    if usual[0] != usual[1] and (is_fixed or not math.isclose(*means, rel_tol=0.25)):
        yield Violation("step size", "A step took {} records, and now takes {}.".format(*usual))
    elif is_stopped and len(sizes[0]) != len(sizes[1]):
        yield Violation("steps", "It took {} steps, and now takes {}.".format(*map(len, sizes)))
    elif not is_in_order or (is_stopped and is_shifted):
        message = "The records come in another order, so the steps hold other ones."
        if pairing.gone and is_stopped:
            message += (
                f" {len(pairing.gone):,} are no longer in these steps, and were not compared."
            )
        yield Violation("order", message)
    elif not is_shifted and any(
        a.steps != b.steps[: len(a.steps)] and b.steps != a.steps[: len(b.steps)]
        for a, b in pairing.pairs
    ):
        yield Violation("order", "Some records come in other steps.")


def _has_both_signs(trained: Trained) -> bool:
    return any(s.weight.startswith("-") for r in trained.parsed_records for s in r.stretches)


def _of_gradient(both: BeforeAndAfter, is_alike: bool) -> Violations:
    """A summed loss gives a gradient that follows its labels, which is no change of its own."""
    steps = zip(both.old.parsed_steps, both.new.parsed_steps, strict=False)
    known = [(a, b, b.gradient / a.gradient) for a, b in steps if a.gradient and b.gradient]
    tolerance = _tolerance(both.old, both.new)
    has_signs = _has_both_signs(both.old)
    ratios = [
        ratio
        for a, b, ratio in known
        if not math.isclose(ratio, 1, rel_tol=tolerance)
        if has_signs or not math.isclose(ratio, b.labels / a.labels, rel_tol=tolerance)
    ]
    if ratios and (is_alike or 2 * len(ratios) > len(known)):
        where = f", in {len(ratios)} of {len(known)} steps" * (len(ratios) < len(known))
        message = f"The gradient is {median(ratios):.3g} times as large as it was{where}."
        yield Violation("gradient", message)


def _is_even(trained: Trained) -> bool | None:
    """Return whether all labels of a step weigh the same, or None if that is not known."""
    weights = {w.lstrip("-") for r in trained.parsed_records for w in _weights(r)} - {"", "+"}
    tolerance = _tolerance(trained, trained)
    return all(math.isclose(float(w), 1, rel_tol=tolerance) for w in weights) if weights else None
