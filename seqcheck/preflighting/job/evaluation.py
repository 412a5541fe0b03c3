"""Judges a job's evaluation data as its training data is judged, and finds overlap with it."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from seqcheck.core.case import Value
from seqcheck.core.data_summary import View
from seqcheck.core.result import Result
from seqcheck.preflighting.data import data_results, views
from seqcheck.preflighting.data.dataset_scan import CHUNK, DatasetScan
from seqcheck.preflighting.data.sources import EVALUATION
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
        repeated = _flags(training, {digest for digest, count in seen.items() if count > 1})
        results += data_results.of_evidence(Overlap(repeated, is_drawn=True), base, len(repeated))
    args = training.trainer.args
    changes: dict[str, Value] = {"per_device_train_batch_size": args.per_device_eval_batch_size}
    if getattr(args, "eval_packing", None) is not None:
        changes["packing"] = args.eval_packing
    for name, own in _plans(plan):
        outcome = data_pass.run(own, changes=changes)
        found = outcome.results
        if scan := outcome.scan:
            digests = {digest for _, digest in _digests(scan)}
            shared = {digest for _, digest in _digests(training) if digest in digests}
            if digests:
                overlap = Overlap(_flags(scan, shared), is_drawn=False)
                found = [*found, *data_results.of_evidence(overlap, base, scan.prepared.records)]
            for row, rule in sorted({r.rows[0]: r.rule for r in found if r.rows}.items()):
                for view in views.of_record(scan, row - 1, f" ({rule})"):
                    shown.append(replace(view, title=f"Evaluation {view.title.lower()}"))
        results += [replace(result, target=name) for result in found]
    return results, shown


def _plans(plan: Plan) -> Iterator[tuple[str, Plan]]:
    """Yield a plan for each evaluation dataset, with that in place of the training data."""
    if plan.evaluation:
        yield EVALUATION, replace(plan, data=plan.evaluation, runs=False, unchecked=[])
    given = getattr(plan.trainer, "eval_dataset", None)
    for name, dataset in given.items() if isinstance(given, dict) else [("", given)]:
        if hasattr(dataset, "__len__"):
            trainer = copy.copy(plan.trainer)
            trainer.train_dataset = dataset
            own = replace(plan, data=None, trainer=trainer, runs=False, unchecked=[])
            yield f"{EVALUATION} {name}".strip(), own
        elif dataset is not None:
            plan.unchecked.append("the evaluation data, which is a stream")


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


def _flags(scan: DatasetScan, digests: set[int]) -> np.ndarray:
    flags = np.zeros(scan.prepared.records, bool)
    flags[[record for record, digest in _digests(scan) if digest in digests]] = True
    return flags
