"""Which of the five links of a job were not judged, and whether that bars a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from seqcheck.command import doubts
from seqcheck.command.observing import Conditions, Seen
from seqcheck.command.verdicts import ON_TARGETS
from seqcheck.core.result import NOT_JUDGED, Result
from seqcheck.rules.records_of_a_job import unread
from seqcheck.trace.training import Training

_RULES = {
    "records": ("dp-partition",),
    "targets": ("shift-exactly-once", *ON_TARGETS),
    "attention": ("documents-isolated",),
    "gradient": ("gradient-matches",),
    "update": ("gradient-matches", "replicas-agree"),
}
_OTHER_TOKENS = (
    "It trains on other tokens than those of the generated records. Give it {model}'s tokenizer, "
    "or else your own data."
)


class _Gap(NamedTuple):
    link: str
    why: str
    is_left_out: bool = False
    """The user's own flags leave the link out."""


def with_gaps(
    results: Sequence[Result], seen: Seen, conditions: Conditions, base: Result
) -> list[Result]:
    """Add a result for each link that was not judged, and in which nothing has failed."""
    failed = {result.rule for result in results if result.status == "failed"}
    has_error = any(result.status == "error" for result in results)
    gaps: dict[str, _Gap] = {}
    for gap in (gap for job in seen.trainings for gap in _gaps(job, seen, conditions)):
        if gap.why and failed.isdisjoint(_RULES[gap.link]):
            gaps[gap.link] = min(gaps.get(gap.link, gap), gap, key=lambda each: each.is_left_out)
    said = {gap.why for gap in gaps.values()}
    kept = [r for r in results if not (r.status == "skipped" and r.message in said)]
    for link, why, is_left_out in gaps.values():
        is_needed = seen.has_records and not is_left_out and not has_error
        gap_result = replace(base, rule=_RULES[link][0], cause=NOT_JUDGED, link=link, message=why)
        kept.append(replace(gap_result, status="error" if is_needed else "skipped"))
    return kept


def _gaps(training: Training, seen: Seen, conditions: Conditions) -> Iterator[_Gap]:
    if obstacle := doubts.obstacle_in(training) or doubts.of_ranks(training):
        yield from (_Gap(link, obstacle) for link in _RULES)
        return
    settings = conditions.settings
    if not training.source and (seen.prompts or settings.teacher):
        yield _Gap("records", "Records are not counted in a job that samples its own tokens.", True)
    elif not training.source:
        yield _Gap("records", _OTHER_TOKENS if seen.has_records else doubts.UNTRACED)
    elif unread(training) and training is seen.trainings[-1]:
        yield _Gap("records", doubts.of_records(training), True)
    has_own_loss = training.intent.has_any_loss or settings.teacher
    yield _Gap("targets", doubts.of_targets(training, first_epoch=True), has_own_loss)
    if training.intent.has_any_loss:
        yield _Gap("targets", doubts.of_weights(training), True)
    is_run_once = conditions.reruns is False
    if doubts.of_attention(training) != doubts.NO_ATTENTION:
        yield _Gap("attention", doubts.of_attention(training), is_run_once)
    yield _Gap("gradient", doubts.of_updates(training, only_grave=True))
    # A job that resumes another runs the same code, and may have no snapshot of its own.
    if not training.earlier_steps:
        is_left_out = is_run_once or conditions.steps == 1
        yield _Gap("gradient", training.rerun_doubts.get("gradient", ""), is_left_out)
    if not any(step.window.is_applied and not step.window.is_skipped for step in training.steps):
        yield _Gap("update", "No optimizer step was seen.")
