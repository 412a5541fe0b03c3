"""More of `gradient-matches`: the steps go downhill, once each, and go on to the job's end."""

from itertools import dropwhile, pairwise

from seqcheck.core.explain import listed
from seqcheck.rules.gradient_matches import gradient_matches
from seqcheck.rules.violation import Violation, Violations, first_of
from seqcheck.trace.training import Training
from seqcheck.trace.windows import LONGEST_IDLE, Window


def _applied(training: Training) -> list[Window]:
    return [each for each in training.windows.all if each.is_applied and not each.is_skipped]


@gradient_matches.also(can_pass=False)
def _steps_go_downhill(training: Training) -> Violations:
    steps = _applied(training)
    measured = [each for each in steps if each.uphill]
    shares = [min(each.uphill) for each in measured]
    if number := first_of(each.number for each in steps if each.least_rate < 0):
        message = f"In step {number}, a learning rate is negative, so the update raises the loss."
        yield Violation("uphill", message)
    elif shares and shares[0] > 0.9 and min(shares) > 0.5:
        message = (
            f"In step {measured[0].number}, {shares[0]:.0%} of the sampled weights move along "
            "their gradient, and not against it. So the update raises the loss."
        )
        yield Violation("uphill", message)


@gradient_matches.also(can_pass=False)
def _gradient_is_applied_once(training: Training) -> Violations:
    steps = [each for each in _applied(training) if not each.is_idle]
    if names := sorted({name for each in steps for name in each.applied_twice}):
        message = (
            f"One gradient is applied twice to {listed(names, 4)}. Give each parameter to one "
            "optimizer, once, and step that once for each gradient."
        )
        yield Violation("applied twice", message)


@gradient_matches.also(can_pass=False)
def _schedule_lasts(training: Training) -> Violations:
    """A further case is left out, since a job may write down how many steps its own data takes."""
    steps = _applied(training)
    idle = [each for each in dropwhile(lambda each: each.is_idle, steps) if each.is_idle]
    if len(idle) > max(LONGEST_IDLE, len(steps) / 4) and not training.first_run:
        message = (
            f"The learning rate falls to 0 in step {idle[0].number}, and {len(idle)} of "
            f"{len(steps)} steps train nothing. The schedule is too short, or is stepped more "
            "often than the optimizer."
        )
        yield Violation("schedule spent", message)


@gradient_matches.also(can_pass=False)
def _optimizer_keeps_its_state(training: Training) -> Violations:
    """A job that trains in stages may mean to start anew, though not in most steps."""
    steps = _applied(training)
    lost = [now for last, now in pairwise(steps) if last.leaves_state and not now.has_state]
    if lost:
        message = (
            f"In {len(lost)} of {len(steps)} steps, from step {lost[0].number}, the optimizer has "
            "lost the state that the step before left, such as Adam's moments. Build it once."
        )
        yield Violation("state lost", message, warning=2 * len(lost) <= len(steps))
