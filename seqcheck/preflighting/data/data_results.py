"""Turns a scan of the dataset into results, each with its share of the data and its records."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from seqcheck.core.explain import share
from seqcheck.core.result import Result
from seqcheck.preflighting.data.dataset_scan import DatasetScan
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import Fault, results_of
from seqcheck.trace.dataset import Prompts, Records

_TEACH_NOTHING = {
    ("has-supervision", "no target"),
    ("pairs-aligned", "equal"),
    ("pairs-aligned", "identical"),
}
_EMPTY_ANSWER = ("has-supervision", "empty answer")


def results(scan: DatasetScan, base: Result) -> list[Result]:
    """Return one result for each finding, and one for each rule that applied and had none."""
    found = []
    for evidence in scan.evidence(base.layout):
        by_record = isinstance(evidence, Records | Prompts)
        found += of_evidence(
            evidence, base, scan.prepared.records if by_record else scan.widths.total()
        )
    found += scan.tally.results(base, partial(_of_batches, scan))
    named = {(result.rule, result.cause): set(result.rows) for result in found}
    found += [
        result
        for result in scan.on_chats.results(base, _of_chats)
        if not result.rows or {*result.rows} - named.get((result.rule, result.cause), set())
    ]
    findings = [result for result in found if result.is_finding]
    broken = {result.rule for result in findings}
    passed = {result.rule: result for result in found if result.rule not in broken}
    return [*findings, *passed.values()]


def about(base: Result, records: Sequence[int], total: int, text: str) -> Result:
    """Return a finding about these records. `text` follows "3 of 100 records (3.0%):"."""
    message = f"{len(records):,} of {total:,} records ({share(len(records), total)}): {text}"
    return replace(base, rows=tuple(record + 1 for record in records), cases=total, message=message)


def failed_if_most_teach_nothing(found: list[Result], scan: DatasetScan) -> list[Result]:
    """Turn the warnings of records that teach nothing into failures, if those are most records.

    This is no rule, since rules also see samples and the evaluation data, and this holds only of
    the whole training data. A record with one empty answer still teaches its other answers, unless
    it is wordless.
    """
    idle = [result for result in found if (result.rule, result.cause) in _TEACH_NOTHING]
    count = len({row for result in idle for row in result.rows} | {at + 1 for at in scan.wordless})
    if scan.wordless:
        idle += [result for result in found if (result.rule, result.cause) == _EMPTY_ANSWER]
    total = scan.prepared.records
    if 2 * count <= total:
        return found
    text = f"\nMost records teach nothing: {count:,} of {total:,}. Mend or remove them."
    return [
        replace(result, status="failed", message=result.message + text)
        if result.rows and result in idle
        else result
        for result in found
    ]


def of_evidence(evidence: object, base: Result, cases: int) -> list[Result]:
    def describe(finding: Result, fault: Fault) -> Result:
        records = fault.violation.records
        return about(finding, records, cases, finding.message) if records else finding

    return results_of([evidence], all_rules(), base, cases, describe)


def _of_chats(finding: Result, fault: Fault) -> Result:
    text = f"{finding.message[0].lower()}{finding.message[1:]}"
    text += f"\nThat is record {fault.violation.records[0] + 1:,}."
    return about(finding, sorted(fault.records), finding.cases, text)


def _of_batches(scan: DatasetScan, finding: Result, fault: Fault) -> Result:
    text = (
        f"{finding.message}\nThat is in batch {fault.place:,}, the first of "
        f"{fault.count:,} with this fault."
    )
    if not fault.records:
        return replace(finding, message=text, cases=scan.widths.total())
    text = f"their batches are wrong.\n{text}"
    return about(finding, sorted(fault.records), scan.prepared.records, text)
