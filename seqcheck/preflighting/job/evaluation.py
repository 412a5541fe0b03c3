"""Judges a job's evaluation data as its training data is judged, and finds overlap with it."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seqcheck.core.data_summary import View
from seqcheck.core.result import Result
from seqcheck.preflighting.data.data_results import of_evidence
from seqcheck.preflighting.data.dataset_scan import CHUNK, DatasetScan
from seqcheck.preflighting.data.sources import EVALUATION
from seqcheck.preflighting.data.views import of_record
from seqcheck.preflighting.job import data_pass
from seqcheck.preflighting.job.plan import Plan
from seqcheck.trace.dataset import Overlap


def judged(plan: Plan, training: DatasetScan) -> tuple[list[Result], list[View]]:
    """Return the results about the evaluation data, and a view of a record for each finding."""
    results = []
    shown = []
    base = data_pass.blank(plan)
    if plan.splits_at_random:
        seen = Counter(digest for _, digest in _digests(training))
        repeated = {digest for digest, count in seen.items() if count > 1}
        results += _overlap(training, repeated, base, is_drawn=True)
    args = training.trainer.args
    changes = {"per_device_train_batch_size": args.per_device_eval_batch_size}
    if getattr(args, "eval_packing", None) is not None:
        changes["packing"] = args.eval_packing
    for name, own in _plans(plan):
        found, scan = data_pass.run(own, changes=changes)
        if scan:
            digests = {digest for _, digest in _digests(scan)}
            shared = {digest for _, digest in _digests(training) if digest in digests}
            if digests:
                found += _overlap(scan, shared, base, is_drawn=False)
            for row, rule in sorted({r.rows[0]: r.rule for r in found if r.rows}.items()):
                for view in of_record(scan, row - 1, f" ({rule})"):
                    shown.append(replace(view, title=f"Evaluation {view.title.lower()}"))
        results += [replace(result, target=name) for result in found]
    return results, shown


def _plans(plan: Plan) -> Iterator[tuple[str, Plan]]:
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


def _digests(scan: DatasetScan) -> Iterator[tuple[int, int]]:
    """Yield each record with a hash of its tokens before truncation, of both sides of a pair."""
    if scan.prepared.uncut is None:
        return
    for table in scan.uncut.iter(CHUNK):
        made = scan.documents_of(table)
        hashes = [hash(ids.tobytes()) for ids in np.split(made.tokens, made.stops[:-1])]
        if scan.pairs:
            hashes = [hash(both) for both in zip(hashes, hashes[len(table) :], strict=False)]
        yield from zip(made.records.tolist(), hashes, strict=False)


def _overlap(scan: DatasetScan, digests: set[int], base: Result, *, is_drawn: bool) -> list[Result]:
    """Return the results about the scan's records that have one of these hashes."""
    flags = np.zeros(scan.prepared.records, bool)
    flags[[record for record, digest in _digests(scan) if digest in digests]] = True
    return of_evidence(Overlap(flags, is_drawn), base, len(flags))
