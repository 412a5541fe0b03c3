"""The rule that a job trains what it trained before. Each kind of change is one violation."""

import math
from itertools import pairwise
from statistics import median, mode

from seqcheck.core import trained as form
from seqcheck.core.spec import Observes
from seqcheck.core.trained import BeforeAndAfter, Trained
from seqcheck.rules.changed_records import changes_in_records, weight_tolerance, weights_of
from seqcheck.rules.paired_records import Pairing, paired
from seqcheck.rules.rule import rule
from seqcheck.rules.violation import Violation, Violations


# It needs two runs, and so takes no part in the search.
@rule(form.RULE, "contract", reads=Observes(0))
def training_unchanged(both: BeforeAndAfter) -> Violations:
    """A job trains what it did in its snapshot, or in the older of two reports.

    Most upgrades break no rule, and change a default. Each record's kept tokens, labels and weights
    are compared, with what a token sees, the records in each step and the size of the gradient.
    Padding and packing that keep all of those are no change.
    """
    old = both.old
    new = both.new
    pairing = paired(old.parsed_records, new.parsed_records)
    is_in_order = all(one.steps[0] == other.steps[0] for one, other in pairing.pairs)
    is_alike = is_in_order and not pairing.gone and not pairing.added
    if _are_regrouped(old, new):
        message = (
            f"The same tokens make {len(new.records):,} documents, and made {len(old.records):,}. "
            "Documents are joined or split, or their positions no longer tell them apart."
        )
        yield Violation("documents", message)
    else:
        yield from changes_in_records(both, pairing, is_alike)
        yield from _of_steps(both, pairing)
    if old.attention and new.attention and old.attention != new.attention:
        message = f"A token saw {old.attention}, and now sees {new.attention}."
        yield Violation("attention", message)
    yield from _of_smoothing(both)
    yield from _of_gradient(both, is_alike)
    if not is_alike and _is_even(old) != _is_even(new) and None not in map(_is_even, (old, new)):
        how = ("differently", "the same") if _is_even(new) else ("the same", "differently")
        yield Violation("weights", "The labels of a step weighed {}, and now {}.".format(*how))
    if moved := [
        name for name in old.defaults if new.defaults.get(name, "") not in ("", old.defaults[name])
    ]:
        listed = (f"{name} from {old.defaults[name]} to {new.defaults[name]}" for name in moved)
        yield Violation("defaults", f"The library's defaults moved: {'; '.join(listed)}.")


def _are_regrouped(old: Trained, new: Trained) -> bool:
    counts = sorted(len(each.records) for each in (old, new))
    is_unnamed = any(record.name == form.UNNAMED for record in old.parsed_records[:1])
    has_same_tokens = math.isclose(old.tokens, new.tokens, rel_tol=0.02) and not old.rest + new.rest
    return is_unnamed and has_same_tokens and counts[0] < 0.8 * counts[1]


def _of_smoothing(both: BeforeAndAfter) -> Violations:
    for old, new in zip(both.old.parsed_steps, both.new.parsed_steps, strict=False):
        before = old.smoothing
        now = new.smoothing
        if before is not None and now is not None and abs(before - now) > 0.015:
            yield Violation("smoothing", f"Label smoothing was {before:g}, and is now {now:g}.")


def _of_steps(both: BeforeAndAfter, pairing: Pairing) -> Violations:
    sides = (both.old, both.new)
    if not all(each.steps and any(r.steps[0] for r in each.parsed_records) for each in sides):
        return
    sizes = [[step.records for step in each.parsed_steps] for each in sides]
    usual = list(map(mode, sizes))
    is_stopped = not (both.old.is_complete and both.new.is_complete)
    is_fixed = all(
        own[:-1].count(size) >= 0.7 * len(own[:-1]) for own, size in zip(sizes, usual, strict=True)
    )
    means = [sum(own) / len(own) for own in sizes]
    places = sorted((one.steps[0], other.steps[0]) for one, other in pairing.pairs)
    # A record that comes or goes moves the later ones, and leaves their order as it was.
    is_in_order = all(one[1] <= other[1] for one, other in pairwise(places))
    is_shifted = bool(pairing.gone or pairing.added)
    if usual[0] != usual[1] and (is_fixed or not math.isclose(*means, rel_tol=0.25)):
        yield Violation("step size", "A step took {} records, and now takes {}.".format(*usual))
    elif is_stopped and len(sizes[0]) != len(sizes[1]):
        yield Violation("steps", "It took {} steps, and now takes {}.".format(*map(len, sizes)))
    elif not is_in_order or (is_stopped and is_shifted):
        message = "The records come in another order, so the steps hold other ones."
        if pairing.gone and is_stopped:
            message += (
                f" {len(pairing.gone):,} are no longer in these steps, and were not compared."
            )
        yield Violation("order", message)
    elif not is_shifted and any(
        a.steps != b.steps[: len(a.steps)] and b.steps != a.steps[: len(b.steps)]
        for a, b in pairing.pairs
    ):
        yield Violation("order", "Some records come in other steps.")


def _of_gradient(both: BeforeAndAfter, is_alike: bool) -> Violations:
    """A summed loss gives a gradient that follows its labels, which is no change of its own."""
    steps = zip(both.old.parsed_steps, both.new.parsed_steps, strict=False)
    known = [(a, b, b.gradient / a.gradient) for a, b in steps if a.gradient and b.gradient]
    tolerance = weight_tolerance(both.old, both.new)
    has_signs = any(record.is_negative for record in both.old.parsed_records)
    ratios = [
        ratio
        for a, b, ratio in known
        if not math.isclose(ratio, 1, rel_tol=tolerance)
        if has_signs or not math.isclose(ratio, b.labels / max(a.labels, 1), rel_tol=tolerance)
    ]
    if ratios and (is_alike or 2 * len(ratios) > len(known)):
        where = f", in {len(ratios)} of {len(known)} steps" * (len(ratios) < len(known))
        message = f"The gradient is {median(ratios):.3g} times as large as it was{where}."
        yield Violation("gradient", message)


def _is_even(trained: Trained) -> bool | None:
    """Return whether all labels of a step weigh the same, or None if that is not known."""
    weights = {w.lstrip("-") for r in trained.parsed_records for w in weights_of(r)} - {"", "+"}
    tolerance = weight_tolerance(trained, trained)
    return all(math.isclose(float(w), 1, rel_tol=tolerance) for w in weights) if weights else None
