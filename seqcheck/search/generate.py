"""Draws the cases of one search. One seed gives the same cases on any machine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, islice
from math import prod
from operator import mul
from random import Random
from typing import TypeVar

from seqcheck.core.case import Case, Example, Value
from seqcheck.core.example_shapes import as_conversation, examples_of
from seqcheck.core.options import Option, unique
from seqcheck.core.spec import TargetSpec
from seqcheck.search.pairs import Pairs, Values
from seqcheck.search.plain_cases import each_option_alone, plain_tails

T = TypeVar("T")
SPARE_DRAWS = 4
"""Where a case is slow to run, so many are drawn, and the one with the most new triples is kept."""
MOST_REPEATS = 200
"""After so many draws in a row that are not new, there is taken to be no other case."""
MOST_ROWS = 130


class Cases:
    """An endless supply. The search tells `pairs` what it has covered, which steers later cases."""

    def __init__(
        self, spec: TargetSpec, template: Case, fixed: Mapping[str, Value], count: int, seed: int
    ) -> None:
        """`count` is how many the search means to take at first."""
        self.spec, self.template, self.count = spec, template, count
        self.fixed = fixed = _kept_in_force(spec, fixed)
        self.pairs = Pairs(replace(spec, options=()) if spec.inputs.cases else spec, fixed)
        self._random, self._keys = Random(seed), set[str]()
        self._first_counts = iter((2, 3, 5, 1))
        """So that even a short search has had batches of several sizes."""
        self._sizes: list[tuple[int, int]] = []

    def __iter__(self) -> Iterator[Case]:
        repeats = 0
        for case in self._listed() if self.spec.inputs.cases else self._drawn():
            repeats = repeats + 1 if case.key in self._keys else 0
            if not repeats:
                self._keys.add(case.key)
                yield case
            elif repeats > MOST_REPEATS and not self.spec.inputs.cases:
                return

    def _listed(self) -> Iterator[Case]:
        for case in self.spec.inputs.cases:
            options = {**case.options, **self.fixed}
            yield self.spec.normalise(
                replace(self.template, examples=case.examples, options=options)
            )

    def _drawn(self) -> Iterator[Case]:
        spec, random = self.spec, self._random
        yield self._case(self._options(_FirstChoice()), _FirstChoice())
        if spec.slow or spec.inputs.sampler_examples:
            plain = [*each_option_alone(spec, self.template, self.fixed)]
            if not spec.needs_ranks and self.count >= spec.max_examples:
                plain += plain_tails(spec, self.template, self.fixed)
            yield from plain[: self.count // 3]
        while True:
            if self.pairs.is_open and (spec.slow or 2 * len(self._keys) >= self.count):
                yield (case := self._case(self._covering(), random, is_real=True))
                self.pairs.tried(case)
            elif spec.slow:
                drawn = [self._normal(self._options(random)) for _ in range(SPARE_DRAWS)]
                yield self._case(max(drawn, key=self.pairs.new_triples).options, random)
            else:
                yield self._case(self._options(random), random)

    def _options(self, random: Random) -> Values:
        free = (option for option in self.spec.options if option.name not in self.fixed)
        return {**{option.name: random.choice(_weighted(option)) for option in free}, **self.fixed}

    def _normal(self, options: Values) -> Case:
        case = self.spec.normalise(replace(self.template, options=options))
        return case.without(*self.pairs.too_costly(case.options))

    def _covering(self) -> Values:
        """Options with one open pair, and then each set to bring the most others."""
        random, pairs = self._random, self.pairs
        kept = pairs.an_open_one(random)
        options = self._options(random)
        free = [o for o in pairs.varied if o.name not in kept and not o.is_rare]
        options = {option.name: options[option.name] for option in free} | kept | dict(self.fixed)
        costly = pairs.too_costly(options)
        options = {name: value for name, value in options.items() if name not in costly}
        for option in random.sample(free, len(free)):
            tries = (
                options | {option.name: v}
                for v in unique(options.get(option.name, option.default), *option.choices)
            )
            options = max(tries, key=pairs.new_pairs)
        return options

    def _case(self, options: Values, random: Random, *, is_real: bool = False) -> Case:
        """Rows that fall under, at and over the limit. An empty one would turn every finding into
        a warning, so a case that `is_real` has none."""
        inputs, choose = self.spec.inputs, random.choice
        case = replace(self._normal(options), kind=choose(inputs.kinds))
        values = self.spec.values(case)
        limit = values.get("max_length", case.declared.get("max_length"))
        near: tuple[int, ...] = ()
        if isinstance(limit, int) and limit <= min(inputs.longest_row, 64):
            near = (max(limit - 1, 1), limit, limit + 1, limit + 3, 2 * limit + 1)
        shapes = examples_of(case.kind, (2, 1, 3, 2, 3, 4, 5, 6, 7, 8, 11, *near))
        rows = self._rows(values, random)
        if inputs.sampler_examples:
            examples = [Example(completion=1, copies=rows)]
        else:
            examples = [choose(shapes) for _ in range(rows)]
        if values.get("format") in inputs.chat_formats:
            examples = [as_conversation(example, turn) for turn, example in enumerate(examples)]
        if inputs.min_tokens_options:
            sizes = (values[name] for name in inputs.min_tokens_options)
            examples = _stretched(
                examples, case.layout.dp * prod(n for n in sizes if type(n) is int)
            )
        if inputs.empty_rows and not is_real and choose(range(12)) == 11:
            row, part = choose(range(len(examples))), choose((0, 1))
            examples[row] = Example() if case.kind == "sft" else examples[row].resized({part: 0})
        return replace(case, examples=tuple(examples))

    def _rows(self, values: Values, random: Random) -> int:
        """Mostly just under, at or just over a batch, an accumulation window, a step of all ranks,
        or two steps. Each of those has its turn before any has another."""
        inputs, layout = self.spec.inputs, self.template.layout
        is_free = random.choice(range(2 if inputs.sampler_examples else 6)) == 0
        if inputs.batch_options and not is_free:
            factors = [n if type(n := values[name]) is int else 1 for name in inputs.batch_options]
            units = [*accumulate((*factors, layout.dp * layout.sp, 2), mul)]
            if not self._sizes:
                self._sizes = [(unit, step) for unit in range(len(units)) for step in (-1, 0, 1)]
                random.shuffle(self._sizes)
            unit, step = self._sizes.pop()
            if any(o.slow and values[o.name] != o.default for o in self.spec.options):
                unit = len(units) - 1  # Few such cases are run, so each has several steps.
            if 0 < units[unit] + step <= MOST_ROWS:
                return int(units[unit] + step)
        if inputs.sampler_examples:
            # Mostly enough for several steps and for two shuffles to differ, and at times very few.
            many = list(range(9, inputs.sampler_examples + 1))
            return random.choice([*many, *many, 1, 1, 2, 3, 4, 5, 7, 8])
        # What packs a whole dataset shows more where it fills several rows.
        more = (12, 16) if inputs.empty_dataset else ()
        return next(self._first_counts, 0) or random.choice((2, 1, 2, 3, 3, 4, 5, 6, 7, 8, *more))


def drawn(
    spec: TargetSpec, template: Case, fixed: Mapping[str, Value], count: int, seed: int
) -> list[Case]:
    """The first cases of a search in which every case runs."""
    cases, found = Cases(spec, template, fixed, count, seed), []
    for case in islice(cases, count):
        cases.pairs.cover(case)
        found.append(case)
    return found


class _FirstChoice(Random):
    def choice(self, choices: Sequence[T]) -> T:  # type: ignore[override]
        return choices[0]


def _weighted(option: Option) -> tuple[Value, ...]:
    """Choices are equally likely unless repeated. A size has its default a third of the time."""
    others = option.choices[1:]
    if option.default in others and not option.slow:
        return option.choices
    defaults = len(others) // 2 if option.size else 1
    if option.neutral:
        defaults = 2 * len(others)  # Each of these costs a run of its own.
    elif option.slow:
        defaults = 19 * len(others)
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


def _kept_in_force(spec: TargetSpec, fixed: Mapping[str, Value]) -> Values:
    """What is fixed, and the default of each option whose other values would undo that."""
    needs = [o.needs for o in spec.options if fixed.get(o.name, o.default) != o.default]
    kept = {
        o.name: o.default for o in spec.options if any(n.get(o.name) == (o.default,) for n in needs)
    }
    return {**kept, **fixed}
