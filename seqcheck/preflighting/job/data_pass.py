"""Runs a job's training and evaluation data through its trainer, and finds overlap between them."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from seqcheck.core.chat import Endings
from seqcheck.core.data_summary import View
from seqcheck.core.errors import CannotCheck
from seqcheck.core.observation import Array, Crash
from seqcheck.core.result import Result
from seqcheck.guarding.tiny_copy import RULE, boundaries_in, isolation
from seqcheck.guarding.trainer import tokenizer_of
from seqcheck.preflighting.data.conversations import Conversations
from seqcheck.preflighting.data.data_loading import EVALUATION
from seqcheck.preflighting.data.dataset_scan import CHUNK, DatasetScan
from seqcheck.preflighting.data.preparation import (
    Changes,
    Prepared,
    as_prepared,
    prepare,
    processes,
)
from seqcheck.preflighting.data.record_findings import about, of_evidence
from seqcheck.preflighting.data.views import of_record, of_records
from seqcheck.preflighting.job.plan import Plan
from seqcheck.rules.violation import of_crash, on_users_text
from seqcheck.trace.chats import after_an_answer, endings_of, stop_ids
from seqcheck.trace.dataset import Overlap
from seqcheck.trace.vocabulary import EOS


def run(
    plan: Plan,
    *,
    changes: Changes | None = None,
    records: Sequence[int] | None = None,
    show: Collection[int] = (),
) -> tuple[list[Result], DatasetScan | None]:
    """Judge the job's data, with `changes` to its config and narrowed to `records`.

    The scan is None if the trainer cannot be built. It keeps the batches indexed by `show`.
    """
    inspection = plan.inspection
    prepared = _prepared(plan, changes or {}, records)
    if isinstance(prepared, Result):
        return [prepared], None
    tokenizer = tokenizer_of(prepared.trainer)
    endings = None if tokenizer is None else _endings(plan, prepared.trainer, tokenizer)
    ends = sorted(endings.turn) if endings else []
    scan = DatasetScan(prepared, plan.attention, plan.model_config, ends, inspection.progress, show)
    if endings and plan.data and not plan.data.form.tokenised and prepared.uncut is not None:
        if tokenizer.is_fast:
            chats = Conversations(scan, endings, plan.kind)
            chats.judge_all()
            if records is None:
                scan.roles, scan.role_sample = chats.roles()
                if scan.chats.unread:
                    inspection.not_checked(scan.chats.limit)
        else:
            inspection.not_checked("the chat template, since the tokenizer gives no offsets")
    results = scan.results(plan.blank)
    if inspection.runs:
        results = [_on_tiny_copy(result, plan, scan) for result in results]
    return results, scan


def _endings(plan: Plan, trainer: Any, tokenizer: Any) -> Endings:
    """Return the tokens that end a turn, and those at which the model stops generating."""
    # TRL makes the head trainable when a template that it clones brings new tokens.
    has_grown = plan.vocabulary and len(tokenizer) > plan.vocabulary
    template = getattr(trainer, "chat_template", None)
    if plan.data and plan.data.form.chat and not after_an_answer(tokenizer, template):
        plan.inspection.not_checked(
            "the template's own end token: it refuses a plain exchange, or writes nothing after one"
        )
    return replace(
        endings_of(tokenizer, plan.stops | stop_ids(tokenizer), template),
        added=stop_ids(getattr(trainer.model, "generation_config", None)) - {EOS},
        learnable=None if has_grown else plan.learnable,
    )


def _prepared(plan: Plan, changes: Changes, records: Sequence[int] | None) -> Prepared | Result:
    """Let the trainer prepare the data. If it crashes, bisect for a record that it stops at."""
    if plan.data is None:
        return as_prepared(plan.trainer)
    dataset = plan.data.dataset
    if records is not None:
        dataset = dataset.select(records)
    # A user's own formatting function may not survive being sent to another process.
    most = plan.trainer and (plan.trainer.args.dataset_num_proc or 1)

    def attempt(first: int, stop: int) -> Prepared | Crash:
        try:
            whole = stop - first == len(dataset)
            part = dataset if whole else dataset.select(range(first, stop))
            return prepare(
                plan.build, part, {**changes, "dataset_num_proc": processes(len(part), most)}
            )
        except CannotCheck:
            raise
        except Exception as error:
            return Crash.of(error)

    total = len(dataset)
    if isinstance(crash := attempt(0, total), Prepared):
        return crash
    said = of_crash(on_users_text(crash)).message
    message = f"The trainer stops as it is built. {said}"
    failed = replace(plan.blank, status="failed", cause=crash.cause, message=message, cases=total)
    spread = sorted({(total - 1) * quarter // 4 for quarter in range(5)})
    if records is not None or all(isinstance(attempt(at, at + 1), Crash) for at in spread):
        return failed
    first = 0
    stop = total
    while stop - first > 1:
        middle = (first + stop) // 2
        if isinstance(attempt(first, middle), Crash):
            stop = middle
        else:
            first = middle
    if isinstance(attempt(first, stop), Prepared):
        return failed  # The crash needs several records together.
    text = f"the trainer stops at record {first + 1:,}, and there may be more like it.\n"
    return about(failed, [first], total, text + said)


def _on_tiny_copy(result: Result, plan: Plan, scan: DatasetScan) -> Result:
    """If packed batches mark their documents soundly, return the verdict on the architecture."""
    is_sound = (result.rule, result.status) == (RULE, "passed")
    # A mask of segment numbers is for a model that was patched to read it.
    if not is_sound or plan.model_config is None or "attention_mask" in scan.boundaries:
        return result
    plan.inspection.announce("packing documents for a tiny copy of the model")
    found = isolation(plan.model_config, plan.attention, boundaries_in(scan.boundaries))
    packs = [key for key in ("packing", "padding_free") if getattr(scan.trainer.args, key, False)]
    return replace(
        result,
        status=found.status,
        cause=found.cause,
        message=found.message,
        trigger=dict.fromkeys(packs, True) if found.is_finding else {},
    )


def of_evaluation(plan: Plan, training: DatasetScan) -> tuple[list[Result], list[View]]:
    """Return the results about the evaluation data, and a view of a record for each finding."""
    results = []
    shown = []
    if plan.splits_at_random:
        records, digests = _digests(training)
        values, counts = np.unique(digests, return_counts=True)
        repeated = records[np.isin(digests, values[counts > 1])]
        results += _overlap(training, repeated, plan.blank, is_drawn=True)
    args = training.trainer.args
    changes = {"per_device_train_batch_size": args.per_device_eval_batch_size}
    if getattr(args, "eval_packing", None) is not None:
        changes["packing"] = args.eval_packing
    for name, own in _evaluation_plans(plan):
        found, scan = run(own, changes=changes)
        if scan:
            records, digests = _digests(scan)
            if records.size:
                shared = records[np.isin(digests, _digests(training)[1])]
                found += _overlap(scan, shared, plan.blank, is_drawn=False)
            for view in of_records(partial(of_record, scan), found, ()):
                shown.append(replace(view, title=f"Evaluation {view.title.lower()}"))
        results += [replace(result, target=name) for result in found]
    return results, shown


def _evaluation_plans(plan: Plan) -> Iterator[tuple[str, Plan]]:
    """Yield a plan for each evaluation dataset, with that in place of the training data."""
    data_only = replace(plan, inspection=replace(plan.inspection, runs=False, unchecked=[]))
    if plan.evaluation:
        yield EVALUATION, replace(data_only, data=plan.evaluation)
    given = getattr(plan.trainer, "eval_dataset", None)
    for name, dataset in given.items() if isinstance(given, dict) else [("", given)]:
        if hasattr(dataset, "__len__"):
            trainer = copy.copy(plan.trainer)
            trainer.train_dataset = dataset
            yield f"{EVALUATION} {name}".strip(), replace(data_only, data=None, trainer=trainer)
        elif dataset is not None:
            plan.inspection.not_checked("the evaluation data, which is a stream")


def _digests(scan: DatasetScan) -> Array:
    """Return two rows: the records, and a hash of each one's tokens before truncation."""
    found = [np.empty((2, 0), np.int64)]
    if scan.prepared.uncut is not None:
        for table in scan.uncut.iter(CHUNK):
            made = scan.documents_of(table)
            hashes = [hash(ids.tobytes()) for ids in made.apart()]
            if scan.pairs:
                hashes = [hash(both) for both in zip(hashes, hashes[len(table) :], strict=False)]
            found.append(np.array([made.records[: len(hashes)], hashes]))
    return np.hstack(found)


def _overlap(scan: DatasetScan, records: Array, base: Result, *, is_drawn: bool) -> list[Result]:
    flags = np.isin(np.arange(scan.prepared.records), records)
    return of_evidence(Overlap(flags, is_drawn), base, len(flags))
