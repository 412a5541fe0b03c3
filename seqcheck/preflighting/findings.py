"""Turns a census into results, each with its share of the data and its records."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seqcheck.core.layout import Layout
from seqcheck.core.observation import Array
from seqcheck.core.result import Result, Status
from seqcheck.guarding.trainer import sharded_twice
from seqcheck.preflighting.dataset_scan import DatasetScan
from seqcheck.preflighting.record_flags import RecordFlag


def results(scan: DatasetScan, base: Result) -> list[Result]:
    """One result for each finding, and one for each rule that applied and had none."""
    found = [*(() if scan.crashed else _of_records(scan, base)), *_of_batches(scan, base)]
    broken = {result.rule for result in found if result.is_finding}
    passed = {result.rule: result for result in found if result.rule not in broken}
    return [result for result in found if result.is_finding] + list(passed.values())


def about(base: Result, records: Array, total: int, text: str) -> Result:
    """A finding about these records. `text` goes on from "3 of 100 records (3.0%):"."""
    rows = tuple((records + 1).tolist())
    message = f"{len(rows):,} of {total:,} records ({share(len(rows), total)}): {text}"
    return replace(base, rows=rows, cases=total, message=message)


def share(part: int, whole: int) -> str:
    return "under 0.1%" if 0 < part < whole / 1000 else f"{part / max(whole, 1):.1%}"


def _counted(*parts: tuple[Array, str]) -> str:
    """The lines under a finding that say how its records divide."""
    return "".join(f"\n{text}: {int(flags.sum()):,}" for flags, text in parts if flags.any())


def _of_records(scan: DatasetScan, base: Result) -> Iterator[Result]:
    has, total, policy = scan.marks.has, scan.prepared.records, scan.policy

    def judged(rule: str, cause: str, flags: Array, text: str, status: Status = "warned") -> Result:
        result = replace(base, rule=rule, cases=total)
        if not flags.any():
            return result
        return about(
            replace(result, status=status, cause=cause), np.flatnonzero(flags), total, text
        )

    trained, overlong = has(RecordFlag.TRAINED), has(RecordFlag.OVERLONG)
    limit = f"max_length={policy.limit}"
    yield judged(
        "has-supervision",
        "no target",
        ~trained,
        "no token is trained on."
        + _counted(
            (~trained & overlong, f"longer than {limit}"),
            (~has(RecordFlag.KEPT), "dropped by the trainer"),
            (~trained & has(RecordFlag.KEPT), "kept in the batches all the same"),
        ),
    )
    if policy.limit:
        part = "start" if policy.truncation_mode == "keep_end" else "end"
        text = f"the {part} is cut off by {limit}."
        yield judged("truncation-per-example", "cut", overlong & trained, text)
    # Rows that came already wrapped end wherever the limit fell.
    if scan.marks.ends and not (policy.cross_documents and scan.by_batch):
        cut, unended = has(RecordFlag.END_CUT) & trained, has(RecordFlag.NO_END)
        yield judged(
            "one-terminator",
            "no end token",
            cut | unended,
            "no end token is trained on at the end, so they do not teach the model to stop."
            + _counted((cut, f"cut off by {limit}"), (unended & ~cut, "missing or masked")),
        )
    padded = has(RecordFlag.PADDING_TRAINED)
    text = "two end tokens in a row are trained on."
    yield judged("one-terminator", "two end tokens", has(RecordFlag.TWO_ENDS) & ~padded, text)
    text = "they begin with two start tokens: their own, and one that the tokenizer adds."
    yield judged("tokens-conserved", "two start tokens", has(RecordFlag.TWO_STARTS), text)
    text = "they come already padded, and that padding is trained on. Store them unpadded."
    yield judged("padding-unsupervised", "padded records", padded, text)
    text = "the prompt is trained on, though their completion_mask leaves it out."
    yield judged("supervision-exact", "mask ignored", has(RecordFlag.PROMPT_TRAINED), text)
    if scan.vocabulary:
        text = f"they hold an id that the model's {scan.vocabulary:,} embeddings do not have."
        yield judged("fields-aligned", "unknown id", has(RecordFlag.UNKNOWN_ID), text, "failed")
    if scan.pairs:
        same = has(RecordFlag.SAME_SIDES)
        text = f"chosen and rejected are equal once they are cut to {limit}, and teach nothing."
        yield judged("pairs-aligned", "equal", has(RecordFlag.EQUAL_SIDES) & trained & ~same, text)
        text = "chosen and rejected are the same to begin with, and teach nothing."
        yield judged("pairs-aligned", "identical", same, text)


def _of_batches(scan: DatasetScan, base: Result) -> Iterator[Result]:
    total, batches = scan.prepared.records, scan.widths.total()

    def failed(rule: str, cause: str, message: str) -> Result:
        return replace(
            base, rule=rule, status="failed", cause=cause, message=message, cases=batches
        )

    for rule, cases in scan.applied.items():
        yield replace(base, rule=rule, cases=cases)
    for (rule, cause), fault in scan.faults.items():
        text = f"{fault.violation.message}\nThat is in batch {fault.first_batch:,}, the first of "
        result = failed(rule, cause, f"{text}{fault.batches:,} with this fault.")
        records = np.array(sorted(fault.records), np.int64)
        text = f"their batches are wrong.\n{result.message}"
        yield about(result, records, total, text) if fault.records else result
    if scan.crashed:
        return
    if not scan.marks.has(RecordFlag.TRAINED).any():
        yield failed(
            "no-crash", "no data", "No record has a target, so there is nothing to train on."
        )
    if not batches:
        return
    for violation in sharded_twice(scan.epoch.loader):
        yield failed("dp-partition", violation.cause, violation.message)
    if scan.prepared.numbers is None:
        yield replace(base, rule="tokens-conserved", cases=batches)
        if (scan.due != scan.found).any():
            yield failed(
                "tokens-conserved",
                "lost",
                f"The packed batches hold {scan.found[0]:,} tokens, which are not the "
                f"{scan.due[0]:,} that packing was given.",
            )
    yield from _divisible(scan, base)


def needed_multiple(layout: Layout) -> int:
    """Ulysses cuts a width into equal parts, and CP's zigzag into two for each rank."""
    return layout.sp * (2 * layout.cp if layout.cp > 1 else 1)


def _divisible(scan: DatasetScan, base: Result) -> Iterator[Result]:
    layout, batches = base.layout, scan.widths.total()
    base = replace(base, rule="length-divisible", cases=batches)
    levels: list[tuple[int, Status, str]] = [
        (layout.cp * layout.sp, "failed", "cannot be cut into equal shards"),
        (needed_multiple(layout), "warned", "cannot be cut zigzag"),
    ]
    for multiple, status, effect in levels:
        if odd := sum(count for width, count in scan.widths.items() if width % multiple):
            message = (
                f"{odd:,} of {batches:,} batches ({share(odd, batches)}) have a width that is no "
                f"multiple of {multiple}, and {effect} on {layout}."
            )
            yield replace(base, status=status, cause="remainder", message=message)
            return
    if needed_multiple(layout) > 1:
        yield base
