"""Does the job's architecture isolate the documents that its batches pack?"""

from dataclasses import replace

from seqcheck.core.result import Result
from seqcheck.guarding.architecture import RULE, boundaries_in, isolation
from seqcheck.preflighting.dataset_scan import DatasetScan
from seqcheck.preflighting.plan import Plan
from seqcheck.search.session import Progress


def with_isolation(
    results: list[Result], plan: Plan, scan: DatasetScan, progress: Progress
) -> list[Result]:
    """Where the packed batches are sound, the verdict on a tiny copy takes the place of theirs."""
    sound = next((r for r in results if (r.rule, r.status) == (RULE, "passed")), None)
    # A mask of segment numbers is for a model that was patched to read it.
    if sound is None or plan.model_config is None or "attention_mask" in scan.boundaries:
        return results
    progress("packing documents for a tiny copy of the model", 0, 0)
    found = isolation(plan.model_config, plan.attention, boundaries_in(scan.boundaries))
    args = scan.prepared.trainer.args
    packs = [name for name in ("packing", "padding_free") if getattr(args, name, False)]
    verdict = replace(
        sound,
        status=found.status,
        cause=found.cause,
        message=found.message,
        trigger=dict.fromkeys(packs, True) if found.is_finding else {},
    )
    return [verdict if result is sound else result for result in results]
