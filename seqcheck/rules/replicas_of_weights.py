"""More of `replicas-agree`: ranks that hold one parameter, or compute one loss, hold it alike."""

from seqcheck.core.explain import listed
from seqcheck.rules.ranks_agreement import replicas_agree
from seqcheck.rules.violation import Violation, Violations
from seqcheck.trace.replicas import Copy
from seqcheck.trace.training import Training


def _pairs(pairs: list[tuple[Copy, Copy]], verb: str = "hold different values of") -> str:
    one, other = pairs[0]
    names = listed((copy.name for pair in pairs for copy in pair), 4)
    return f"Ranks {one.rank} and {other.rank} {verb} {names}"


@replicas_agree.also(when=lambda job: len(job.job) > 1 and job.steps)
def _copies_start_and_stay_equal(training: Training) -> Violations:
    windows = training.windows
    disagreements = {
        "TP tokens": "are given different tokens, and each holds a slice of the logits",
        "TP hidden states": "give their slices of the head different hidden states",
        "TP softmax": "each take a softmax of their own, and not one together",
        "TP labels": "disagree on which slice of the logits has the label",
    }
    for each in training.batches:
        if cause := each.seen.disagreement:
            who = f"rank {each.seen.rank} and its TP peers"
            yield Violation(cause, f"In step {each.step}, {who} {disagreements[cause]}.")
    # Experts differ between DP ranks too, and then tokens are sent to them.
    has_experts = any(each.seen.communicates for each in training.batches)
    drifts = [drift for drift in windows.history.drifts.values() if not drift.is_at_the_end]
    unequal = [(drift.one, drift.other) for drift in drifts if not drift.step]
    unequal += [] if has_experts else training.replicas.unequal_peers()
    if unequal:
        message = f"{_pairs(unequal)} from the start. Seed them alike, or broadcast one's."
        yield Violation("unequal start", message)
    elif windows.synchronised:
        message = (
            f"{_pairs(windows.synchronised, 'apply one gradient to')}, which are no copies. "
            "Copies must start equal, and different experts or shards must not be averaged."
        )
        yield Violation("unequal start", message)
    # `gradient-matches` reports those that drift because their gradients differ.
    explained = {key for step in training.steps for key in step.combination.unequal}
    drifts = [d for d in drifts if d.step and training.replicas.identities[d.one] not in explained]
    if drifts:
        step = min(drift.step for drift in drifts)
        pairs = [(drift.one, drift.other) for drift in drifts]
        yield Violation("drift", f"{_pairs(pairs)} after step {step}. They started equal.")
