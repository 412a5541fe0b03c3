"""Turns a scan of the dataset into results, each with its share of the data and its records."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from seqcheck.core.explain import share
from seqcheck.core.result import Result
from seqcheck.preflighting.conversations import Verdicts
from seqcheck.preflighting.dataset_scan import DatasetScan
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.rules.violation import Violation
from seqcheck.trace.dataset import Prompts, Records

_TEACH_NOTHING = {
    ("has-supervision", "no target"),
    ("pairs-aligned", "equal"),
    ("pairs-aligned", "identical"),
}
_EMPTY_ANSWER = ("has-supervision", "empty answer")


def results(scan: DatasetScan, chats: Verdicts | None, base: Result) -> list[Result]:
    """One result for each finding, and one for each rule that applied and had none."""
    found = [*_of_epoch(scan, base), *_of_batches(scan, base)]
    if chats:
        named = {(result.rule, result.cause): set(result.rows) for result in found}
        found += [
            result
            for result in _of_chats(chats, base, scan.prepared.records)
            if not result.rows
            or not named.get((result.rule, result.cause), set()) >= {*result.rows}
        ]
    broken = {result.rule for result in found if result.is_finding}
    passed = {result.rule: result for result in found if result.rule not in broken}
    return [result for result in found if result.is_finding] + list(passed.values())


def about(base: Result, records: Sequence[int], total: int, text: str) -> Result:
    """A finding about these records. `text` goes on from "3 of 100 records (3.0%):"."""
    message = f"{len(records):,} of {total:,} records ({share(len(records), total)}): {text}"
    return replace(base, rows=tuple(record + 1 for record in records), cases=total, message=message)


def failed_if_most_teach_nothing(
    found: list[Result], wordless: Sequence[int], total: int
) -> list[Result]:
    """Turn the warnings of records that teach nothing into failures, if those are most records.

    It is for the whole training data. A rule also sees samples of that, and the evaluation data.
    A record with an empty answer still teaches its others, unless it is among `wordless`.
    """
    idle = [result for result in found if (result.rule, result.cause) in _TEACH_NOTHING]
    count = len({row for result in idle for row in result.rows} | {at + 1 for at in wordless})
    if wordless:
        idle += [result for result in found if (result.rule, result.cause) == _EMPTY_ANSWER]
    if 2 * count <= total:
        return found
    text = f"\nMost records teach nothing: {count:,} of {total:,}. Mend or remove them."
    return [
        replace(result, status="failed", message=result.message + text)
        if result.rows and result in idle
        else result
        for result in found
    ]


def _finding(base: Result, violation: Violation) -> Result:
    return replace(
        base,
        status="warned" if violation.warning else "failed",
        cause=violation.cause,
        message=violation.message,
    )


def _of_epoch(scan: DatasetScan, base: Result) -> Iterator[Result]:
    for evidence in scan.evidence(base.layout):
        cases = (
            scan.prepared.records
            if isinstance(evidence, Records | Prompts)
            else scan.widths.total()
        )
        yield from of_evidence(evidence, base, cases)


def of_evidence(evidence: object, base: Result, cases: int) -> Iterator[Result]:
    for rule, violations in judge([evidence], all_rules()).items():
        held = replace(base, rule=rule, cases=cases)
        for violation in violations:
            found, records = _finding(held, violation), violation.place.records
            yield about(found, records, cases, found.message) if records else found
        if not violations:
            yield held


def _of_chats(chats: Verdicts, base: Result, total: int) -> Iterator[Result]:
    yield from (replace(base, rule=rule, cases=total) for rule in sorted(chats.applied))
    for (rule, cause), violation in chats.first.items():
        found = replace(_finding(replace(base, rule=rule), violation), table=violation.table)
        text = f"{violation.message[0].lower()}{violation.message[1:]}"
        text += f"\nThat is record {violation.place.records[0] + 1:,}."
        yield about(found, sorted(set(chats.records[rule, cause])), total, text)


def _of_batches(scan: DatasetScan, base: Result) -> Iterator[Result]:
    for rule, cases in scan.applied.items():
        yield replace(base, rule=rule, cases=cases)
    for (rule, _), fault in scan.faults.items():
        found = _finding(replace(base, rule=rule, cases=scan.widths.total()), fault.violation)
        text = (
            f"{found.message}\nThat is in batch {fault.first_batch:,}, the first of "
            f"{fault.batches:,} with this fault."
        )
        if fault.records:
            text = f"their batches are wrong.\n{text}"
            yield about(found, sorted(fault.records), scan.prepared.records, text)
        else:
            yield replace(found, message=text)
