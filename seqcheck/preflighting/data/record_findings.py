"""Makes the results that name records, whichever way the job's batches were read."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from seqcheck.core.explain import share
from seqcheck.core.policy import Policy
from seqcheck.core.result import Result
from seqcheck.preflighting.documents import Documents, RecordFlagger
from seqcheck.rules.rule import all_rules
from seqcheck.rules.tally import Fault, Tally, results_of
from seqcheck.trace.dataset import Records

BY_RECORD = ("has-supervision", "one-terminator")
"""These rules are judged on the records, which says more than judging each batch would."""
_TEACH_NOTHING = {
    ("has-supervision", "no target"),
    ("pairs-aligned", "equal"),
    ("pairs-aligned", "identical"),
}
_EMPTY_ANSWER = ("has-supervision", "empty answer")


def about(
    base: Result, records: Sequence[int], total: int, text: str, noun: str = "records"
) -> Result:
    """Return a finding about these records. `text` follows "3 of 100 records (3.0%):"."""
    message = f"{len(records):,} of {total:,} {noun} ({share(len(records), total)}): {text}"
    return replace(base, rows=tuple(record + 1 for record in records), cases=total, message=message)


def of_evidence(evidence: object, base: Result, cases: int, noun: str = "records") -> list[Result]:
    def describe(finding: Result, fault: Fault) -> Result:
        records = fault.violation.records
        return about(finding, records, cases, finding.message, noun) if records else finding

    return results_of([evidence], all_rules(), base, cases, describe)


def of_documents(
    segments: Documents, tokenizer: Any, ends: list[int], base: Result
) -> list[Result]:
    """Judge the segments with no records to match them to. The findings number none."""
    count = len(segments.lengths)
    # Full rows that are all labels are cut from a stream, and need not end in an end token.
    is_full = segments.lengths == segments.lengths.max()
    is_stream = is_full.mean() > 0.5 and segments.labelled.mean() > 0.9
    knows_ends = bool(ends) and not is_stream
    records = Records(flags=np.zeros(count, np.uint16), policy=Policy(), knows_ends=knows_ends)
    RecordFlagger(records, tokenizer, ends).as_trained(replace(segments, records=np.arange(count)))
    hint = "\nGive --data to have the records named." * bool(segments.labelled.any())
    return [
        replace(r, rows=(), message=r.message + hint) if r.rows else r
        for r in of_evidence(records, base, count, "documents")
    ]


def with_chats(found: list[Result], on_chats: Tally, base: Result) -> list[Result]:
    """Add the conversations' findings that name further records. Keep one pass for each rule."""
    named = {(result.rule, result.cause): result.rows for result in found}
    found = list(found)
    for result in on_chats.results(base, _of_chats):
        if not result.rows or {*result.rows} - {*named.get((result.rule, result.cause), ())}:
            found.append(result)
    findings = [result for result in found if result.is_finding]
    broken = {result.rule for result in findings}
    passed = {result.rule: result for result in found if result.rule not in broken}
    return [*findings, *passed.values()]


def _of_chats(finding: Result, fault: Fault) -> Result:
    text = (
        f"{finding.message[0].lower()}{finding.message[1:]}\n"
        f"That is record {fault.violation.records[0] + 1:,}."
    )
    return about(finding, sorted(fault.records), finding.cases, text)


def failed_if_most_teach_nothing(
    found: list[Result], wordless: Collection[int], total: int, spared: Collection[int] = ()
) -> list[Result]:
    """Turn the warnings of records that teach nothing into failures, if those are most records.

    This is no rule, since rules also see samples and the evaluation data, and this holds only of
    the whole training data. A record with one empty answer still teaches its other answers, unless
    it is `wordless`. The job may have been told to leave out those that are `spared`.
    """
    idle = [result for result in found if (result.rule, result.cause) in _TEACH_NOTHING]
    count = len({row - 1 for result in idle for row in result.rows}.union(wordless) - {*spared})
    if wordless:
        idle += [result for result in found if (result.rule, result.cause) == _EMPTY_ANSWER]
    total -= len(spared)
    if 2 * count <= total:
        return found
    text = f"\nMost records teach nothing: {count:,} of {total:,}. Mend or remove them."
    return [
        replace(result, status="failed", message=result.message + text)
        if result.rows and result in idle
        else result
        for result in found
    ]
