"""Draws the cases of one search. One seed gives the same cases on any machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from random import Random
from typing import TypeVar

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.example_shapes import examples_of
from seqcheck.core.options import Option, unique
from seqcheck.core.spec import TargetSpec

T = TypeVar("T")
SPARE_DRAWS = 4


def drawn(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value], count: int, seed: int
) -> list[Case]:
    """`count` cases. Where each is slow to run, more are drawn and the most varied are kept."""
    if spec.inputs.cases:
        return _listed(spec, template, fixed)[:count]
    wanted = count * SPARE_DRAWS if spec.slow else count
    simplest = _draw(spec, template, fixed, _FirstChoice())
    cases, random = {simplest.key: simplest}, Random(seed)
    for _ in range(10 * wanted):
        if len(cases) < wanted:
            case = _draw(spec, template, fixed, random)
            cases[case.key] = case
    pool = list(cases.values())
    if not (spec.slow or spec.inputs.sampler_examples):
        return pool[:count]
    alone = list(_each_option_alone(spec, template, fixed))[: count // 4]
    return _most_varied(pool, spec, count - len(alone)) + alone


def _listed(spec: TargetSpec, template: Case, fixed: Mapping[str, Value]) -> list[Case]:
    cases = (
        spec.normalise(replace(template, examples=case.examples, options={**case.options, **fixed}))
        for case in spec.inputs.cases
    )
    return list({case.key: case for case in cases}.values())


class _FirstChoice(Random):
    def choice(self, choices: Sequence[T]) -> T:  # type: ignore[override]
        return choices[0]


def _draw(spec: TargetSpec, template: Case, fixed: Mapping[str, Value], random: Random) -> Case:
    """Options first, then rows that fall under, at and over the limit."""
    inputs, choose = spec.inputs, random.choice
    kind = choose(inputs.kinds)
    options = {o.name: choose(_weighted(o)) for o in spec.options if o.name not in fixed}
    options |= fixed
    limit = options.get("max_length", template.declared.get("max_length"))
    near: tuple[int, ...] = ()
    if isinstance(limit, int) and limit <= min(inputs.longest_row, 64):
        near = (max(limit - 1, 1), limit, limit + 1, limit + 3, 2 * limit + 1)
    shapes = examples_of(kind, (2, 1, 3, 2, 3, 4, 5, 6, 7, 8, 11, *near))
    examples = [choose(shapes) for _ in range(choose((2, 1, 2, 3, 3, 4, 5, 6, 7, 8)))]
    if inputs.sampler_examples:
        # Mostly enough for several steps and for two shuffles to differ, and now and then very few.
        counts = (*range(9, inputs.sampler_examples + 1),) * 2 + (1, 1, 2, 3, 4, 5, 7, 8)
        examples = [Example(completion=1, copies=choose(counts))]
    if inputs.min_tokens_options:
        sizes = (options[name] for name in inputs.min_tokens_options)
        least = template.layout.dp * prod(size for size in sizes if isinstance(size, int))
        examples = _stretched(examples, least)
    if inputs.empty_rows and choose(range(12)) == 11:
        row, part = choose(range(len(examples))), choose((0, 1))
        examples[row] = Example() if kind == "sft" else examples[row].resized({part: 0})
    return spec.normalise(replace(template, kind=kind, examples=tuple(examples), options=options))


def _weighted(option: Option) -> tuple[Value, ...]:
    """Choices are equally likely, except that a size option has its default a third of the time."""
    others = option.choices[1:]
    defaults = len(others) // 2 if option.size else 1
    if option.neutral:
        defaults = 2 * len(others)  # Each of these costs a run of its own.
    elif option.unusual:
        defaults = 4 * len(others)  # These turn every finding into a warning.
    return (option.default,) * max(defaults, 1) + others


def _stretched(examples: list[Example], tokens: int) -> list[Example]:
    """The examples, repeated and made longer until they hold more than this many tokens."""
    if sum(example.length for example in examples) > tokens:
        return examples
    examples = (examples * 9)[: max(len(examples), 9)]
    factor = tokens // sum(example.length for example in examples) + 1
    return [
        Example(
            prompt=example.prompt * factor,
            completion=(example.length - example.prompt) * factor + index,
        )
        for index, example in enumerate(examples)
    ]


def _each_option_alone(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value]
) -> Iterator[Case]:
    """Loaders as most people set them up, with enough examples for an order to show. Of any other
    target, the comparisons that need a second option, on enough rows for a whole step.

    Drawn cases cross so many options that they seldom leave a plain path in use.
    """
    options_to_try, kind = spec.options, spec.inputs.kinds[0]
    if spec.inputs.sampler_examples:
        examples: tuple[Example, ...] = (
            Example(completion=1, copies=spec.inputs.sampler_examples - 1),
        )
    else:
        options_to_try = tuple(option for option in spec.options if option.neutral and option.needs)
        examples = tuple(examples_of(kind, (length,))[0] for length in range(2, 10))
        template = replace(template, kind=kind)
    for option in options_to_try:
        needed = {name: allowed[0] for name, allowed in option.needs.items()}
        for value in unique(*option.choices)[1:] if option.name not in fixed else ():
            options = {**needed, option.name: value, **fixed}
            case = spec.normalise(replace(template, examples=examples, options=options))
            if option.name in case.options:
                yield case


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
