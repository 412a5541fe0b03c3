"""The results of one run of a command, whatever kinds of job it holds."""

from dataclasses import replace

from seqcheck.command import rollout_verdicts, verdicts
from seqcheck.command.observing import Seen
from seqcheck.core.explain import plural
from seqcheck.core.result import Result
from seqcheck.rules.records_of_a_job import records_in
from seqcheck.trace.training import Training


def results_of_run(seen: Seen, base: Result) -> list[Result]:
    results = []
    for job in seen.trainings:
        own = replace(base, readings=(*base.readings, *_readings(job)))
        if seen.prompts and job.steps:
            results += rollout_verdicts.results_of(job, seen.prompts, seen.reward_calls, own)
        else:
            results += verdicts.results_of(job, own)
    return results


def _readings(training: Training) -> list[str]:
    """Say what a step holds, leaving out a last one that may be short, and what was a sample."""
    steps = training.steps[:-1] or training.steps
    if not steps:
        return []

    def spread(counts: list[int], noun: str) -> str:
        least = f"{min(counts):,} to " if min(counts) < max(counts) else ""
        return least + plural(max(counts), noun)

    noun = "record" if training.source else "document"
    records = spread([records_in(step, training) for step in steps], noun)
    targets = spread([len(step.label_weights) for step in steps], "target")
    found = [f"{records} and {targets} in a step"]
    if 0 < training.rerun_steps < len(training.steps):
        found.append(f"{training.rerun_steps} of {len(training.steps)} steps probed by reruns")
    return found
