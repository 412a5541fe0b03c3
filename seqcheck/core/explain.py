"""Results as plain text: the one formatter behind the terminal, pytest and exceptions."""

import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from seqcheck.core import downstream, trained
from seqcheck.core.case import Case, Example
from seqcheck.core.options import spell
from seqcheck.core.result import COMMAND, NOT_JUDGED, NOT_TRIED, NOT_USED, Line, Result, group_by

_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_MAIN_LIBRARIES = ("trl", "transformers", "accelerate", "deepspeed", "megatron-core")
_TOLD_BY_MESSAGE = (NOT_USED, NOT_JUDGED, NOT_TRIED)


def visible(text: object) -> str:
    """Return the text with control characters escaped, as in `\\x1b[31m`, but for `\\n` and tabs.

    XML cannot hold them, and they could recolour or reorder the text around them.
    """
    return _INVISIBLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def one_line(text: object) -> str:
    """Like `visible`, but also escape line breaks, so a name cannot fake a line of the report."""
    return visible(text).replace("\n", "\\n").replace("\t", "\\t")


def wrap(line: str, width: int, hang: int = 2) -> list[str]:
    """Split a line into several that fit. A word is broken only if no line could hold it."""
    if len(line) <= width:
        return [line]
    indent = " " * min(len(line) - len(line.lstrip()) + hang, width // 2)
    return textwrap.wrap(line, width, subsequent_indent=indent, break_on_hyphens=False)


def listed(names: Iterable[object], most: int = 8) -> str:
    """Return the distinct names with commas between them, and a count of those past `most`."""
    distinct = list(dict.fromkeys(map(str, names)))
    more = f" and {len(distinct) - most:,} more" if len(distinct) > most else ""
    return ", ".join(distinct[:most]) + more


def plural(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def releases(result: Result) -> list[str]:
    """Return the versions that identify a run: its target's own library, and all that is pinned."""
    pinned = dict(pin.partition("==")[::2] for pin in result.pins)
    known = pinned | result.versions
    library = result.target.partition(".")[0]
    own = "megatron-core" if library == "megatron" else library
    shown = [own] if own in _MAIN_LIBRARIES else []
    return [f"{name} {known[name]}" for name in dict.fromkeys([*shown, *pinned]) if name in known]


def subject(result: Result) -> str:
    """Return the target's name, with the versions that identify it and where it ran."""
    details = releases(result)
    if result.layout.world_size > 1:
        details.append(str(result.layout))
    device = "pretended GPUs, in a rehearsal" if result.device == "rehearsal" else result.device
    if result.launcher:
        details.append(f"{result.launcher}, {result.backend} on {device}")
    elif device != "cpu":
        details.append(f"on {device}")
    return result.target + (f" ({'; '.join(details)})" if details else "")


def status_word(result: Result) -> str:
    """Return the word that heads a result, such as FAILED or KNOWN."""
    if result.stale:
        return "STALE"
    return "KNOWN" if result.known else result.status.upper()


def remark(result: Result) -> str:
    """Return what a heading adds after the rule's name."""
    return " (flaky)" if result.flaky else " (grown)" if result.grown else ""


def explain(result: Result, also: Sequence[Result] = (), width: int = sys.maxsize) -> str:
    """Return a result as text. `also` are findings of the same cause, which get a line each."""
    when = f"   when {spell(result.trigger)}" if result.trigger else ""
    word = "CHANGED" if result.rule == trained.RULE and result.is_finding else status_word(result)
    heading = f"{word} {result.rule}{remark(result)}   {subject(result)}"
    first, *details = result.message.expandtabs(4).rstrip("\n").split("\n")
    lines = [heading + when] if len(heading + when) <= width or not when else [heading, when[1:]]
    lines += [first, *(f"  {line}" for line in details)]
    if result.table:
        lines += ["", *table(result.table, width)]
    if result.witness and result.is_finding and result.rule != downstream.RULE:
        is_moved = result.witness.layout != result.layout and result.kind != COMMAND
        fewer = f", on {result.witness.layout}" if is_moved else ""
        lines.append(f"Smallest input: {describe(result.witness)}{fewer}.")
    if result.rows:
        lines.append(f"Records: {listed(result.rows, 20)}.")
    if result.cell:
        lines.append(f"In cell {result.cell}{_with(result)}.")
    lines += _also(result, also)
    if result.reason:
        lines.append(f"Accepted because: {result.reason}")
    return "\n".join(part for line in lines for part in wrap(one_line(line), width))


def _with(result: Result) -> str:
    return f", with {spell(result.settings)}" if result.settings else ""


def _also(result: Result, others: Sequence[Result]) -> list[str]:
    """Return the lines that say where else, and with which other triggers, a finding shows."""
    here = (result.cell, result.versions)
    for name in ("model_type", "template"):
        if all(name in r.trigger and (r.cell, r.versions) == here for r in others):
            return _also_by(name, others)
    places = defaultdict(list)
    for other in others:
        how = f" on {other.layout}" if other.layout != result.layout else ""
        if other.trigger != result.trigger:
            how += f" when {spell(other.trigger)}" if other.trigger else " by default"
        if other.cell != result.cell and other.cell:
            places[how].append(f"cell {other.cell}")
        elif (other.versions, other.device) != (result.versions, result.device):
            places[how].append(f"{subject(other)} on {other.device}")
        elif how := how + (_with(other) if other.settings != result.settings else ""):
            places.setdefault(how, [])
    return [f"Also{how}{' in ' if at else ''}{listed(at)}." for how, at in places.items()]


def _also_by(swept: str, others: Sequence[Result]) -> list[str]:
    """Return lines that list the models or templates which share a cause, grouped by trigger."""
    alike = defaultdict(list)
    for value, results in group_by(others, lambda other: str(other.trigger[swept])).items():
        rests = (spell({k: v for k, v in r.trigger.items() if k != swept}) for r in results)
        alike["; or ".join(filter(None, dict.fromkeys(rests)))].append(value)
    return [
        f"Also for {', '.join(types)}{f', when {when}' if when else ''}."
        for when, types in alike.items()
    ]


def share(part: int, whole: int) -> str:
    """Return a part of a whole as a percentage. A tiny part is not rounded to zero."""
    return "under 0.1%" if 0 < part < whole / 1000 else f"{part / max(whole, 1):.1%}"


def grouped(results: Iterable[Result]) -> list[list[Result]]:
    """Group the results that differ only in trigger or layout. Failures come last."""
    seen: Counter[str] = Counter()

    def key(result: Result) -> tuple[object, ...]:
        shared = (
            result.target,
            result.cell,
            result.pins,
            result.cause == NOT_JUDGED or result.rule,
            status_word(result) + remark(result),
            result.message if result.cause in _TOLD_BY_MESSAGE else result.cause or id(result),
        )
        # A search that gives two witnesses for one cause and trigger has found two faults.
        how = (result.trigger, result.layout, result.settings, result.versions, result.device)
        search = repr((shared, how))
        seen[search] += 1
        return shared, seen[search] if result.is_finding and result.witness else 1

    groups = group_by(results, key)
    return sorted(groups.values(), key=lambda group: status_word(group[0]) in ("FAILED", "ERROR"))


def explain_all(results: Iterable[Result]) -> str:
    """Return the results as text, with those of one cause explained together."""
    return "\n\n".join(explain(first, others) for first, *others in grouped(results))


def table(lines: Sequence[Line], width: int = sys.maxsize) -> list[str]:
    """Return a token table's rows. Columns that do not fit go on in another table below."""
    label = max(len(line.label) for line in lines) + 3
    cell = max([3, *(len(text) for line in lines for text in line.cells)]) + 2
    columns = max(len(line.cells) for line in lines)
    most = max((width - label) // cell, 1)
    rows = []
    for start in range(0, max(columns, 1), most):
        if start:
            rows.append("")
        for line in lines:
            texts = line.cells[start : start + most]
            rows.append(f"  {line.label:<{label}}" + "".join(f"{text:<{cell}}" for text in texts))
            marks = ["^" if start + at in line.marks else "" for at in range(len(texts))]
            if any(marks):
                rows.append(" " * (label + 2) + "".join(f"{mark:<{cell}}" for mark in marks))
    return [row.rstrip() for row in rows]


def describe(case: Case) -> str:
    """Return a case's examples in words, such as `2 examples of 3 tokens`."""
    rows = [_example(example, case) for example in case.examples]
    if not rows:
        return "an empty dataset"
    count = case.row_count
    noun = "pair" if case.kind == "preference" else "example"
    if len(set(rows)) == 1:
        return f"{count} {noun}{'s' if count > 1 else ''} of {rows[0]}"
    if len(rows) > 5:
        lengths = [example.length for example in case.examples]
        return f"{count} {noun}s of {min(lengths)} to {max(lengths)} tokens"
    return f"{count} {noun}s, of {'; '.join(rows)}"


def _example(example: Example, case: Case) -> str:
    if "segments" in example.to_json():
        parts = (
            f"{s.length} {s.role}{' (trained)' if s.trained else ''}"
            + (f" [{s.form}]" if s.form != "text" else "")
            for s in example.segments
        )
        return f"{' + '.join(parts)} tokens"
    if case.kind == "preference":
        return (
            f"{example.prompt} prompt, {example.completion} chosen and {example.rejected} "
            "rejected tokens"
        )
    if example.length == example.completion and case.kind == "sft":
        return f"{example.length} token{'' if example.length == 1 else 's'}"
    text = f"{example.prompt} prompt + {example.completion} completion tokens"
    if len(example.segments) > 2:
        text += f", then {example.second_prompt} + {example.second_completion}"
    return text
