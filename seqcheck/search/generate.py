"""The cases of one search: those that Hypothesis draws, and a few of extreme size."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import hypothesis
from hypothesis import HealthCheck, Phase, configuration
from hypothesis import strategies as st

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.options import unique
from seqcheck.core.spec import Process, TargetSpec
from seqcheck.strategies import for_target

LONG_ROWS = (2_100, 66_000)
"""Past where 8-bit integers, bf16 and fp16 stop counting exactly; then past int16 and uint16."""
MANY_ROWS = 1_100
"""More than `Dataset.map` takes at a time."""
MOST_WHEN_DENSE = 3_000
"""The most tokens to give a target that builds a dense mask, which grows with their square."""
SPARE_DRAWS = 4


def drawn(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value], count: int, seed: int
) -> list[Case]:
    """`count` cases. Where each is slow to run, more are drawn and the most varied are kept."""
    wanted = count * SPARE_DRAWS if spec.slow else count
    cases: dict[str, Case] = {}
    # After its first ten examples Hypothesis mostly varies earlier ones, which leaves pairs of
    # options untried. So each example is a handful of cases, and each run stops at ten.
    size = min(wanted // 8 + 1, 40)
    handfuls = st.lists(for_target(spec, template, fixed), min_size=size, max_size=size)
    settings = hypothesis.settings(
        hypothesis.settings.get_profile("default"),
        max_examples=10,
        phases=[Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(HealthCheck),
    )

    def collect(handful: list[Case]) -> None:
        cases.update((case.key, case) for case in handful)

    with _scratch_home():
        for run in range(wanted // size + 1):
            hypothesis.seed(f"{seed} {run}")(settings(hypothesis.given(handfuls)(collect)))()
            if len(cases) >= wanted:
                break
    pool = list(cases.values())
    if spec.inputs.sampler_examples:
        alone = list(_each_option_alone(spec, template, fixed))[: count // 4]
        return _most_varied(pool, spec, count - len(alone)) + alone
    return _most_varied(pool, spec, count) if spec.slow else pool[:count]


def _each_option_alone(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value]
) -> Iterator[Case]:
    """Loaders as most people set them up, with enough examples for an order to show.

    Drawn cases cross so many options that they seldom leave a plain path in use.
    """
    examples = (Example(completion=1, copies=spec.inputs.sampler_examples - 1),)
    for option in spec.options:
        needed = {name: allowed[0] for name, allowed in option.needs.items()}
        for value in unique(*option.choices)[1:] if option.name not in fixed else ():
            options = {**needed, option.name: value, **fixed}
            case = spec.normalise(replace(template, examples=examples, options=options))
            if option.name in case.options:
                yield case


@contextmanager
def _scratch_home() -> Iterator[None]:
    """Hypothesis caches what it reads from source files, by default in the user's folder."""
    home: Any = configuration.storage_directory(intent_to_write=False)
    with tempfile.TemporaryDirectory() as scratch:
        configuration.set_hypothesis_home_dir(scratch)
        try:
            yield
        finally:
            configuration.set_hypothesis_home_dir(getattr(home, "path", home))


def _most_varied(pool: list[Case], spec: TargetSpec, count: int) -> list[Case]:
    """Greedy pairwise coverage of option values and row shapes. The simplest case comes first."""
    traits = [_pairs(case, spec) for case in pool]
    tried: dict[object, int] = {}
    left, chosen = list(range(1, len(pool))), [0]
    while left and len(chosen) < count:
        for pair in traits[chosen[-1]]:
            tried[pair] = tried.get(pair, 0) + 1
        window = left[:60]
        best = max(window, key=lambda i: sum(0.5 ** tried.get(pair, 0) for pair in traits[i]))
        left = left[60:] + [index for index in window if index != best]
        chosen.append(best)
    return [pool[index] for index in chosen]


def _pairs(case: Case, spec: TargetSpec) -> list[object]:
    values = spec.values(case)
    limit = values.get("max_length")
    limit = limit if isinstance(limit, int) else 1 << 30
    lengths = [row.length for row in case.examples]
    traits: list[object] = [
        (o.name, o.name in case.options if o.size else values[o.name])
        for o in spec.options
        if len(o.choices) > 1
    ]
    if spec.inputs.sampler_examples:
        traits.append(("samples", case.size > 8))
    traits += [
        ("rows", min(len(lengths), 3)),
        ("over, under", max(lengths) > limit, min(lengths) < limit),
        ("prompt fills", any(row.prompt >= limit for row in case.examples)),
    ]
    # An empty row turns every finding into a warning, so such a case covers little.
    if case.has_empty_rows:
        return [("empty", trait) for trait in traits]
    return [(a, b) for index, a in enumerate(traits) for b in traits[:index]]


def extremes(
    spec: TargetSpec, models: list[Case], fixed: Mapping[str, Value]
) -> Iterator[list[Case]]:
    """Series of ever larger cases, with the options of the given ones. A crash ends one."""
    neutral = [
        option.name for option in spec.options if option.neutral and option.name not in fixed
    ]
    adjustable = "max_length" not in fixed and any(o.name == "max_length" for o in spec.options)
    for index, model in enumerate(models):
        model = model.without(*neutral)
        other = int(model.kind == "preference")
        short = Example(prompt=1, completion=2, rejected=other)
        limit = fixed.get("max_length", model.declared.get("max_length"))
        lengths = sorted(
            {
                *LONG_ROWS,
                *(limit + d for d in (-1, 0, 1, 3) if isinstance(limit, int) and limit > 64),
            }
        )
        series = []
        for length in (n for n in lengths if n <= spec.inputs.longest_row):
            case = replace(model, examples=(replace(short, completion=length - 1), short))
            series.append(case.with_options({"max_length": length + 16}) if adjustable else case)
        yield series
        if (
            spec.inputs.longest_row >= 3 * MANY_ROWS
            and index < 2
            and spec.process < Process.FRESH_RANKS
        ):
            many = replace(model, examples=(replace(short, copies=MANY_ROWS),))
            # A collator that pads to its limit would give each of these rows the whole of it.
            yield [many.with_options({"max_length": 8}) if adjustable else many]
    if spec.inputs.empty_dataset:
        yield [replace(models[0], examples=())]
