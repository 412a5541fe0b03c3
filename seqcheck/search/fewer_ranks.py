"""Shrinks a failure's layout. Each smaller layout needs new ranks, so the search cannot do it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from seqcheck.core.case import Case
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.core.spec import TargetSpec
from seqcheck.rules.rule import rules_for
from seqcheck.search import outcomes
from seqcheck.search.findings import Moved
from seqcheck.search.trials import Runner, Trials

OpenRunner = Callable[[Layout], AbstractContextManager[Runner]]
MANY_RANKS = 8


def moved_to(small: Runner, layout: Layout, large: TargetSpec, fixed: frozenset[str]) -> Moved:
    """Judges the cases of a large layout on the ranks of a small one."""
    trials = Trials(small, rules_for(small.spec), fixed)

    def move(case: Case) -> Case | None:
        # The defaults of some options follow the layout.
        moved = small.spec.normalise(replace(case, layout=layout, options=large.values(case)))
        return None if small.spec.lacks(moved) else moved

    return trials, move


def same_axes(layout: Layout) -> Layout:
    """Each size divides the old one, and a pipeline keeps a middle stage."""
    sizes = {
        axis: next((n for n in range(2, size) if size % n == 0), size)
        for axis, size in vars(layout).items()
    }
    return Layout(**sizes | {"pp": min(layout.pp, 3)})


def on_fewer_ranks(result: Result, open_runner: OpenRunner) -> Result:
    """The result, with its witness on the smallest layout on which it fails in the same way."""
    if result.status != "failed" or result.known or result.cause in ("hung", "flood"):
        return result
    assert result.witness is not None
    for layout in _smaller(result.witness.layout):
        witness = replace(result.witness, layout=layout)
        # A target need not support the smaller layout.
        with suppress(CannotCheck), open_runner(layout) as runner:
            trials = Trials(runner, rules_for(runner.spec), frozenset(result.settings))
            found = [] if runner.spec.lacks(witness) else trials.of(witness).violations(result.rule)
            same = [v for v in found if v.cause == result.cause and not v.warning]
            if same:
                result = outcomes.of_violation(
                    result, result.rule, same[0], witness, result.trigger
                )
        if result.witness == witness:
            return on_fewer_ranks(result, open_runner)
    return result


def _smaller(layout: Layout) -> Iterator[Layout]:
    """One axis at a time, and never down to one rank, where a target takes other code paths."""
    for axis, size in vars(layout).items():
        for fewer in range(1, min(size, 4)):
            if (smaller := replace(layout, **{axis: fewer})).world_size > 1:
                yield smaller
