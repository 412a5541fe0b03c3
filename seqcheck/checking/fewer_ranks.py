"""Shrinks a failure's layout, which takes other worlds than the one that was searched."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import replace

from seqcheck.checking import outcomes
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout
from seqcheck.core.result import Result
from seqcheck.rules.rule import rules_for
from seqcheck.search.trials import Runner, Trials

Open = Callable[[Layout], AbstractContextManager[Runner]]


def on_fewer_ranks(result: Result, open_world: Open) -> Result:
    """The result, with its witness on the smallest layout where that breaks in the same way."""
    if result.status != "failed" or result.known or result.cause in ("hung", "flood"):
        return result
    assert result.witness is not None
    for layout in _smaller(result.witness.layout):
        witness = replace(result.witness, layout=layout)
        # A target need not support the smaller layout.
        with suppress(CannotCheck), open_world(layout) as runner:
            trials = Trials(runner, rules_for(runner.spec), frozenset(result.settings))
            found = [] if runner.spec.lacks(witness) else trials.of(witness).violations(result.rule)
            same = [v for v in found if v.cause == result.cause and not v.warning]
            if same:
                result = outcomes.of_violation(
                    result, result.rule, same[0], witness, result.trigger
                )
        if result.witness == witness:
            return on_fewer_ranks(result, open_world)
    return result


def _smaller(layout: Layout) -> Iterator[Layout]:
    """One axis at a time, and never down to one rank, where a distributed target is another."""
    for axis, size in vars(layout).items():
        for fewer in range(1, min(size, 4)):
            if (smaller := replace(layout, **{axis: fewer})).world_size > 1:
                yield smaller
