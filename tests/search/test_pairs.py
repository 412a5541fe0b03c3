"""The search crosses its options, sizes its datasets by them, and keeps to a budget."""

from itertools import combinations, product

import pytest
from batches import padded
from drawing import drawn

import seqcheck
from seqcheck import Case, Layout, Target
from seqcheck.core.options import Option, flag
from seqcheck.core.spec import Inputs, TargetSpec
from seqcheck.search.pairs import Pairs

OPTIONS = (
    *(Option(f"o{n}", (0, 1, 2)) for n in range(8)),
    flag("packing"),
    Option("strategy", ("a", "b"), needs={"packing": (True,)}),
    Option("mode", ("c", "d"), needs={"packing": (False,)}),
)


@pytest.mark.parametrize("seed", range(3))
def test_a_few_cases_cover_every_pair_that_can_occur(seed):
    spec = TargetSpec(options=OPTIONS, slow=True)

    def pairs_of(all_options):
        return {p for each in all_options for p in combinations(spec.in_force(each).items(), 2)}

    rest = list(product(*(option.choices for option in OPTIONS[8:])))
    names = [option.name for option in OPTIONS]
    due = pairs_of(
        dict(zip(names, (*[a] * n, *[b] * (8 - n), *more), strict=True))
        for a, b, n, more in product(range(3), range(3), range(8), rest)
    )
    assert Pairs(spec, {}).counts == (0, len(due))
    assert pairs_of(case.options for case in drawn(spec, Case(examples=()), {}, 30, seed)) == due


def test_datasets_lie_around_a_batch_a_window_a_step_and_two():
    options = (Option("batch", (3,)), Option("accumulation", (2,)))
    spec = TargetSpec(options=options, inputs=Inputs(batch_options=("batch", "accumulation")))
    cases = drawn(spec, Case(examples=(), layout=Layout(dp=2)), {}, 20, seed=0)
    due = {size + step for size in (3, 6, 12, 24) for step in (-1, 0, 1)}
    assert {len(case.examples) for case in cases} >= due


def test_a_pair_that_is_refused_is_not_counted_as_covered():
    def factory(flat=False, left=False):
        if flat and left:
            raise ValueError("not both")
        return padded

    options = {"flat": [False, True], "left": [False, True]}
    neutral = {"container": "list", "extra_key": False, "reused": False}
    report = seqcheck.check(Target(factory, options=options), settings=neutral, max_examples=12)
    assert {result.pairs for result in report.results} == {(3, 4)}


def test_a_budget_goes_on_past_the_usual_cases_and_ends_where_it_is_told(monkeypatch):
    def cases(**options):
        report = seqcheck.check(lambda rows: padded(rows), isolate=False, **options)
        return max(result.cases for result in report.results)

    monkeypatch.setattr("seqcheck.search.searching.MOST_EXAMPLES", 450)
    monkeypatch.setattr("seqcheck.search.sizes.OtherSizes.examine", lambda *_: None)
    assert (cases(budget=1e-9), cases(budget=1e5, max_examples=9), cases(budget=1e5)) == (1, 9, 450)
    with pytest.raises(seqcheck.CannotCheck, match="budget must be over 0"):
        cases(budget=float("nan"))
