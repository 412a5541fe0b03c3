"""The rule that compares a job with itself, split another way."""

from collections import Counter
from dataclasses import replace

import numpy as np

from seqcheck.core.options import ONE_MICRO_BATCH
from seqcheck.core.result import Line
from seqcheck.core.spec import Observes
from seqcheck.rules.rollout_rows import Weighed, is_close, weighed_rows
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Bound, Violation, Violations
from seqcheck.trace.combination import distance, shared
from seqcheck.trace.events import ObservedProcess, Samples
from seqcheck.trace.run import Comparison
from seqcheck.trace.table import Columns, lines
from seqcheck.trace.training import ObservedStep, Splits, Training
from seqcheck.trace.vocabulary import example_name

OTHER_ROWS = "the first steps of the two runs hold different rows"


def _rows(step: ObservedStep) -> Counter[int]:
    """Count the step's records or, on the user's own data, the tokens that lead up to a label."""
    rows = Counter(example for each in step.batches for example in each.examples)
    if rows:
        return rows
    for each in step.batches:
        needed = np.logical_or.accumulate(each.seen.live[:, ::-1], axis=1)[:, ::-1]
        rows.update(each.batch.tokens[needed.ravel() & ~each.batch.padding].tolist())
    return rows


def obstacle(splits: Splits) -> str:
    """Return why two jobs' first steps cannot be compared, or an empty string."""
    steps = one, other = (splits.one.steps[0], splits.other.steps[0])
    if _rows(one) != _rows(other):
        return OTHER_ROWS
    if any(each.seen.random for step in steps for each in step.batches):
        return "the model draws random numbers, as dropout does"
    if not distance(splits.one.first_weights, splits.other.first_weights) < 1e-5:
        return "the two runs start from different weights, so give them a seed"
    gradients = [step.window.gradient for step in steps]
    if doubt := one.combination.doubt or other.combination.doubt:
        return doubt
    if not np.isfinite(distance(*gradients)):
        return "the optimizer's gradient could not be read"
    if not np.any(shared(*gradients)):
        return "the gradient is zero"
    return ""


def comparable(splits: Splits) -> list[tuple[ObservedStep, ObservedStep]]:
    """Return the first step of both jobs and, while no weight has moved, the steps after it."""
    if not (splits.one.steps and splits.other.steps) or obstacle(splits):
        return []
    pairs = []
    for one, other in zip(splits.one.steps, splits.other.steps, strict=False):
        gradients = (one.window.gradient, other.window.gradient)
        if _rows(one) != _rows(other) or not np.isfinite(distance(*gradients)):
            break
        pairs.append((one, other))
        if not (one.window.is_idle and other.window.is_idle):
            break
    return pairs


@rule(
    "split-irrelevant",
    "model",
    needs="It needs a first step of several micro-batches that are equally large.",
    when=comparable,
    reads=Observes.GRADIENTS,
    neutral=ONE_MICRO_BATCH,
)
def split_irrelevant(splits: Splits) -> Violations:
    """The same rows give the same update, however they are split over micro-batches and ranks.

    It needs no reference, so it holds for any loss. A loss that breaks it trains another model when
    the job moves to another number of GPUs.
    """
    yield from _different_updates(splits)


def _different_updates(splits: Splits) -> Violations:
    for one, other in comparable(splits):
        tolerance = 0.05 if one.is_half or other.is_half else 2e-3
        gradients = [one.window.gradient, other.window.gradient]
        for violation in _difference(gradients, splits.names, one.number, tolerance):
            yield replace(violation, table=_table(one, other))
            return


def _difference(
    gradients: list[Samples], names: tuple[str, str], step: int, tolerance: float
) -> Violations:
    if (error := distance(*gradients)) <= tolerance:
        return
    ours, theirs = shared(*gradients)
    scale = float(ours @ theirs / max(ours @ ours, 1e-300))
    rescaled = np.linalg.norm(theirs - scale * ours) <= tolerance * np.linalg.norm(theirs)
    how = f"is {scale:.3g} times that" if rescaled else f"differs by {error:.1%} from that"
    message = (
        f"On the same rows, the gradient of step {step} with {names[1]} {how} with {names[0]}."
    )
    cause = "rescaled" if rescaled else "differs"
    violation = Violation(cause, message, size=float(error / tolerance))
    yield violation.measuring("split error", Bound("at most", tolerance), error)


def _first_steps(runs: Comparison) -> Splits | None:
    """Return the first step of both runs, if they can be compared.

    Later steps may differ rightly: KTO estimates its KL term within each micro-batch.
    """
    jobs = []
    for run in (runs.base, runs.variant):
        events = run.first.events
        ends = [n for n, event in enumerate(events) if event["event"] == "step"]
        if run.crash or not ends or any(event["event"] == "trouble" for event in events):
            return None
        process = ObservedProcess.of(events[: ends[0] + 1])
        jobs.append(Training([process], replace(run.policy, loss="any")))
    sizes = [each.batch.rows for each in jobs[0].batches]
    # A mean of micro-batches' means is the mean of their rows only if they are equally large.
    if len(sizes) < 2 or (runs.base.policy.loss == "batch_mean" and len(set(sizes)) > 1):
        return None
    splits = Splits(jobs[0], jobs[1], (f"{len(sizes)} micro-batches", "one batch"))
    return splits if comparable(splits) else None


@split_irrelevant.also(when=_first_steps)
def _one_batch_gives_the_same(runs: Comparison) -> Violations:
    if splits := _first_steps(runs):
        yield from _different_updates(splits)


def _whole_gradients(runs: Comparison) -> list[Samples]:
    steps = runs.base.first.steps[:1] + runs.variant.first.steps[:1]
    return [{"all": s.whole_gradient} for s in steps if isinstance(s.whole_gradient, np.ndarray)]


@split_irrelevant.also(when=lambda runs: len(_whole_gradients(runs)) == 2)
def _one_batch_gives_the_same_gradient(runs: Comparison) -> Violations:
    tolerance = runs.base.first.steps[0].tolerance.gradient
    yield from _difference(_whole_gradients(runs), ("several micro-batches", "one"), 1, tolerance)


def _table(one: ObservedStep, other: ObservedStep) -> tuple[Line, ...]:
    """Return a table of the micro-batch that each record was in."""
    places = [
        {example: n for n, each in enumerate(step.batches, start=1) for example in each.examples}
        for step in (one, other)
    ]
    shown = sorted(places[0])[:12]
    table: Columns = {
        "example": map(example_name, shown),
        "micro-batch, first run": map(places[0].get, shown),
        "micro-batch, second run": map(places[1].get, shown),
    }
    return lines(table) if shown else ()


def _first_rollout_steps(runs: Comparison) -> list[list[Weighed]]:
    """Return the first step of both runs, in one order, if both hold the same completions."""
    both = [run.first.rollouts for run in (runs.base, runs.variant)]
    firsts = [step for each in both if each for step in weighed_rows(each) if step[0].row.step == 0]
    if len(firsts) < 2 or both[0] is None or both[0].divisor == "micro_batch":
        return []
    firsts = [sorted(step, key=lambda e: (e.sample.prompt, e.sample.tokens)) for step in firsts]
    held = ([(e.sample.prompt, e.sample.tokens, e.sample.advantage) for e in s] for s in firsts)
    return firsts if next(held) == next(held) else []


@split_irrelevant.also(when=_first_rollout_steps)
def _one_batch_weighs_the_same(runs: Comparison) -> Violations:
    for split, whole in zip(*_first_rollout_steps(runs), strict=True):
        if not is_close(split.weight, whole.weight):
            message = (
                f"In step 1, each token of {split.sample.name} weighs {split.weight:.3g} with "
                f"accumulation, and {whole.weight:.3g} when the same completions are one batch."
            )
            yield Violation("differs", message)
            return
