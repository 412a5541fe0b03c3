"""Draws the cases of one search. One seed gives the same cases on any machine."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate, product
from math import prod
from operator import mul
from random import Random
from typing import Any

from seqcheck.core.case import Case, Example, Value, Values
from seqcheck.core.example_shapes import as_conversation, examples_of
from seqcheck.core.options import Option, unique
from seqcheck.core.spec import TargetSpec
from seqcheck.search.pairs import Pairs

SPARE_DRAWS = 4
"""For a slow target, this many cases are drawn, and the one with the most new triples is run."""
MOST_REPEATS = 200
"""After this many repeated draws in a row, the supply of cases is taken to be exhausted."""
MOST_ROWS = 130
ROUND = 32
"""For a slow target in one process, so many cases are drawn at once, and can run side by side.
It does not follow the number of cores, or neither would the cases be the same on any machine."""


class Cases:
    """An iterator of distinct cases. The search marks in `pairs` what it has covered, which steers
    the later cases."""

    def __init__(
        self, spec: TargetSpec, template: Case, fixed: Values, count: int, seed: int
    ) -> None:
        """`count` is the number of cases that the search plans to take."""
        self.spec = spec
        self.template = replace(template, kind=spec.inputs.kinds[0])
        self.count = count
        self.fixed = _kept_in_force(spec, fixed)
        self.pairs = Pairs(replace(spec, options=()) if spec.inputs.cases else spec, self.fixed)
        self._random = Random(seed)
        self._keys = set[str]()
        self._first_counts = iter((2, 3, 5, 1))
        """The row counts of the first cases, so that even a short search has several."""
        self._sizes: list[tuple[int, int]] = []
        self._coming = iter(self)

    def next_round(self, most: int, *, while_open: bool) -> list[Case]:
        """Return up to `most` cases, or only as many as would leave no pair open."""
        is_alone = self.template.layout.world_size == 1 and not self.spec.needs_ranks
        size = min(most, ROUND if self.spec.slow and is_alone else 1)
        cases: list[Case] = []
        while len(cases) < size and (self.pairs.open or not while_open):
            if (case := next(self._coming, None)) is None:
                break
            cases.append(case)
            if len(cases) < size:
                self.pairs.promise(case)
        self.pairs.settle()
        return cases

    def __iter__(self) -> Iterator[Case]:
        repeats = 0
        listed = [self._plain(case.examples, case.options) for case in self.spec.inputs.cases]
        for case in listed or self._drawn():
            repeats = repeats + 1 if case.key in self._keys else 0
            if not repeats:
                self._keys.add(case.key)
                yield case
            elif repeats > MOST_REPEATS and not listed:
                return

    def _drawn(self) -> Iterator[Case]:
        """Yield the default case, some plain ones, and then covering or random ones without end."""
        spec = self.spec
        random = self._random
        yield self._case(self._options(_FirstChoice()), _FirstChoice())
        if spec.slow or spec.inputs.sampler_examples:
            plain = [*self._each_option_alone()]
            if not spec.needs_ranks and self.count >= spec.max_examples:
                plain += self._plain_tails()
            yield from plain[: self.count // 3]
        while True:
            if self.pairs.open and (spec.slow or 2 * len(self._keys) >= self.count):
                case = self._case(self._covering(), random, is_real=True)
                self.pairs.tried(case)
                yield case
            elif spec.slow:
                drawn = [self._normal(self._options(random)) for _ in range(SPARE_DRAWS)]
                yield self._case(max(drawn, key=self.pairs.new_triples).options, random)
            else:
                yield self._case(self._options(random), random)

    def _plain(self, examples: tuple[Example, ...], options: Values) -> Case:
        """Return a case of the target's first kind, with these options and the user's."""
        case = replace(self.template, examples=examples, options=options | self.fixed)
        return self.spec.normalise(case)

    def _examples(self, lengths: Iterable[int]) -> tuple[Example, ...]:
        return tuple(examples_of(self.template.kind, (length,))[0] for length in lengths)

    def _each_option_alone(self) -> Iterator[Case]:
        """Yield cases in which one option, and those that it needs, differ from their defaults.

        Drawn cases cross so many options that they seldom take the plain paths that most users do.
        For a loader, each kind of loader gets fewer examples than ranks, and each option gets
        enough for an order to show. For other targets, only some options are tried: the unusual
        ones, those crossed with few others, and neutral ones that need a second option.
        """
        spec = self.spec
        needed_names = {name for option in spec.options for name in option.needs}
        gates = [option for option in spec.options if option.name in needed_names]
        tries: list[tuple[Option, tuple[Example, ...]]]
        if most := spec.inputs.sampler_examples:
            tries = [(o, (Example(completion=1),)) for o in gates if not o.needs]
            tries += [(o, (Example(completion=1, copies=most - 1),)) for o in spec.options]
        else:
            rows = self._examples(range(2, 10))
            tries = [(o, rows) for o in spec.options if o.unusual or (o.neutral and o.needs)]
            tries += [(o, rows[:3]) for o in spec.options if o.crossed_with]
            if spec.inputs.batch_options and self.template.layout.dp > 1:
                # Too few cases run on ranks to cover the pairs, so each other path comes first.
                tries += [(o, rows) for o in gates if o.default is False and not o.slow]
        for option, examples in tries:
            needed = {name: allowed[0] for name, allowed in option.needs.items()}
            if option.name in self.fixed or spec.lacks(replace(self.template, options=needed)):
                continue
            formats = [{"format": each} for each in option.needs.get("format", ())] or [{}]
            for value, form in product(unique(*option.choices)[1:], formats):
                case = self._plain(examples, {**needed, **form, option.name: value})
                if option.name in case.options:
                    yield case

    def _plain_tails(self) -> Iterator[Case]:
        """Yield cases whose epoch ends one row into a new batch, or a new accumulation window.

        Every batch size is tried with every accumulation. The other options keep their defaults,
        because streaming, dropping or stopping early would hide how such an epoch ends.
        """
        names = self.spec.inputs.batch_options
        if len(names) != 2:
            return
        sizes: Any = (self.spec.choices(name, self.fixed) for name in names)
        for batch, accumulation in product(*sizes):
            if accumulation <= 1:
                continue
            for rows in (batch + 1, batch * accumulation + 1):
                examples = self._examples(2 + row % 3 for row in range(rows))
                yield self._plain(examples, {names[0]: batch, names[1]: accumulation})

    def _options(self, random: Random) -> Values:
        """Return a drawn value for each option that is not fixed."""
        free = (option for option in self.spec.options if option.name not in self.fixed)
        return {option.name: random.choice(_weighted(option)) for option in free}

    def _normal(self, options: Values) -> Case:
        """Return a case with no rows, and those of the options that count and are affordable."""
        case = self._plain((), options)
        return case.without(*self.pairs.too_costly(case.options))

    def _covering(self) -> Values:
        """Return options that have one uncovered pair, and as many others as a greedy pass adds."""
        random = self._random
        pairs = self.pairs
        kept = pairs.an_open_one(random)
        # The pairs that are left by then need rare values, which the greedy pass does not add.
        if len(self._keys) >= self.count:
            kept = pairs.with_open_ones(kept, random)
        options = self._options(random)
        free = [o for o in pairs.varied if o.name not in kept and not o.is_rare]
        options = {option.name: options[option.name] for option in free} | kept | self.fixed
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
        """Return a case with these options, and rows that fall under, at and over the limit.

        An empty row would turn every finding into a warning, so a case that `is_real` has none.
        """
        inputs = self.spec.inputs
        choose = random.choice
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
            row = choose(range(len(examples)))
            part = choose((0, 1))
            examples[row] = Example() if case.kind == "sft" else examples[row].resized({part: 0})
        return replace(case, examples=tuple(examples))

    def _rows(self, values: Values, random: Random) -> int:
        """Return the number of rows for a case.

        Most counts are just under, at or just over a batch, an accumulation window, a step of all
        ranks, or two steps. Each of those counts is used once before any is used again.
        """
        inputs = self.spec.inputs
        layout = self.template.layout
        is_free = random.choice(range(2 if inputs.sampler_examples else 6)) == 0
        if inputs.batch_options and not is_free:
            factors = [n if type(n := values[name]) is int else 1 for name in inputs.batch_options]
            units = [*accumulate((*factors, layout.dp * layout.sp, 2), mul)]
            if not self._sizes:
                self._sizes = [(unit, step) for unit in range(len(units)) for step in (-1, 0, 1)]
                random.shuffle(self._sizes)
            unit, step = self._sizes.pop()
            if any(option.slow for option in self.spec.changed(values)):
                unit = len(units) - 1  # Few such cases are run, so each has several steps.
            if 0 < units[unit] + step <= MOST_ROWS:
                return int(units[unit] + step)
        if inputs.sampler_examples:
            # Mostly enough for several steps and for two shuffles to differ, and at times very few.
            many = list(range(9, inputs.sampler_examples + 1))
            return random.choice([*many, *many, 1, 1, 2, 3, 4, 5, 7, 8])
        # A target that packs a whole dataset shows more faults when it fills several rows.
        more = (12, 16) if inputs.empty_dataset else ()
        return next(self._first_counts, 0) or random.choice((2, 1, 2, 3, 3, 4, 5, 6, 7, 8, *more))


class _FirstChoice(Random):
    """Always draws the first choice, which is the default."""

    def choice(self, choices: Any) -> Any:
        return choices[0]


def _weighted(option: Option) -> tuple[Value, ...]:
    """Return the values to draw an option from, with the default repeated to make it likelier.

    An option that repeats its default has set its own weights, unless it is slow.
    """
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
    """Return the examples, repeated and lengthened until they hold more than `tokens` tokens."""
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


def _kept_in_force(spec: TargetSpec, fixed: Values) -> Values:
    """Return the fixed options, plus each default that a fixed option needs in order to count."""
    needs = [option.needs for option in spec.changed(fixed)]
    kept = {
        o.name: o.default for o in spec.options if any(n.get(o.name) == (o.default,) for n in needs)
    }
    return kept | fixed
