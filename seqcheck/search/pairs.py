"""The pairs of option values that a target allows, and which of them some case has had."""

from collections import Counter
from collections.abc import Iterator
from itertools import combinations, product
from random import Random

from seqcheck.core.case import Case, Value, Values
from seqcheck.core.options import Option, unique
from seqcheck.core.spec import TargetSpec

MOST_SIZES = 4
"""A size option with more values than this counts as having two: its default, and any other."""
MOST_TRIES = 2
"""A pair is given up once this many cases with it were refused, or crashed."""
MOST_JOINED = 200
"""The most open pairs that are tried for a place in one case."""


class Pairs:
    """Tracks which pairs of option values the search has covered.

    Each value has a number. A value counts only in a case that meets its option's needs.
    """

    def __init__(self, spec: TargetSpec, fixed: Values) -> None:
        self.spec = spec
        self.fixed = fixed
        self.varied = [
            option
            for option in spec.options
            if option.name not in fixed and len({*option.choices}) > 1 and not option.unusual
        ]
        self._numbers: dict[tuple[str, Value], int] = {}
        self._ways: list[list[Values]] = []
        """For each number, the settings that give that value: the option's, and those it needs."""
        owners: list[Option] = []
        for option in self.varied:
            values = unique(*option.choices)
            for index, value in enumerate(values):
                if index < 2 or not (option.size and len(values) > MOST_SIZES):
                    self._ways.append([])
                    owners.append(option)
                self._numbers[option.name, value] = len(owners) - 1
                self._ways[-1] += self._ways_to(option, value)
        self._uncovered: set[tuple[int, ...]] = {
            (one, other)
            for one, other in combinations(range(len(owners)), 2)
            if self._are_crossed(owners[one], owners[other]) and any(self._ways_to_both(one, other))
        }
        self.open = set(self._uncovered)
        """The uncovered pairs that are still worth a case."""
        self._promised: set[tuple[int, ...]] = set()
        self._total = len(self.open)
        self._tries: Counter[tuple[int, ...]] = Counter()
        self._triples: set[tuple[int, ...]] = set()

    def _are_crossed(self, one: Option, other: Option) -> bool:
        """True if the values of these two options are to be paired.

        Two neutral options are not, because they are judged one at a time. An option that needs a
        slow one is paired only with slow ones, or every pair would cost a slow case.
        """
        if one is other or (one.neutral and other.neutral):
            return False
        return all(
            (b.slow or not self._refines_slow(a)) and b.name in (a.crossed_with or [b.name])
            for a, b in ((one, other), (other, one))
        )

    def _refines_slow(self, option: Option) -> bool:
        needed = ((self.spec.by_name[name], allowed) for name, allowed in option.needs.items())
        return any(o.slow and o.default not in ok and o.name not in self.fixed for o, ok in needed)

    def _ways_to(self, option: Option, value: Value) -> list[Values]:
        """Return each setting of the needed options under which `option` has this value."""
        needed = list(option.needs)
        for name in needed:
            needed += [other for other in self.spec.by_name[name].needs if other not in needed]
        choices = [self.spec.choices(name, self.fixed) for name in needed]
        # Without this, the product would double with each option that is needed.
        for index, allowed in enumerate(option.needs.values()):
            choices[index] = tuple(choice for choice in choices[index] if choice in allowed)
        ways = (dict(zip(needed, each, strict=True)) for each in product(*choices))
        return [
            way | {option.name: value}
            for way in ways
            if option.name in (found := self.spec.in_force({**self.fixed, **way}))
            and all(name in found or way[name] == self.spec.by_name[name].default for name in way)
        ]

    def _ways_to_both(self, one: int, other: int) -> Iterator[Values]:
        for first, second in product(self._ways[one], self._ways[other]):
            if self._fit(first, second):
                yield first | second

    def _fit(self, first: Values, second: Values) -> bool:
        """True if one case can have both sets of values."""
        agree = all(second.get(name, value) == value for name, value in first.items())
        return agree and not self.too_costly(first | second)

    def too_costly(self, options: Values) -> list[str]:
        """Return the neutral options that are set beside a rare value.

        Each neutral option costs one more run of the case, which is too much for a rare one.
        """
        changed = [option for option in self.spec.changed(options) if option.name not in self.fixed]
        is_rare = any(option.is_rare for option in changed)
        return [option.name for option in changed if is_rare and option.neutral]

    def _combinations(self, values: Values, size: int) -> set[tuple[int, ...]]:
        """Return each pair or triple of these values, as their numbers in rising order."""
        numbers = [self._numbers[value] for value in values.items() if value in self._numbers]
        return set(combinations(sorted(numbers), size))

    def _open_in(self, options: Values) -> set[tuple[int, ...]]:
        return self._combinations(self.spec.in_force(options), 2) & self.open

    @property
    def counts(self) -> tuple[int, int]:
        """The number of covered pairs, and the number of all pairs."""
        return self._total - len(self._uncovered), self._total

    def an_open_one(self, random: Random) -> Values:
        """Return the settings that give a random pair which is still worth a case."""
        one = random.choice(sorted({first for first, _ in self.open}))
        other = random.choice(sorted(second for first, second in self.open if first == one))
        return random.choice(list(self._ways_to_both(one, other)))

    def with_open_ones(self, settings: Values, random: Random) -> Values:
        """Return the settings, with those of as many other open pairs as agree with them."""
        for one, other in random.sample(sorted(self.open), min(len(self.open), MOST_JOINED)):
            ways = (way for way in self._ways_to_both(one, other) if self._fit(settings, way))
            settings = {**settings, **next(ways, {})}
        return settings

    def new_pairs(self, options: Values) -> int:
        """Return how many open pairs these options would cover."""
        return 0 if self.too_costly(options) else len(self._open_in(options))

    def new_triples(self, case: Case) -> float:
        """Return the share of the case's triples of non-default values that no case has had."""
        triples = self._combinations(case.options, 3)
        return len(triples - self._triples) / max(len(triples), 1)

    def cover(self, case: Case) -> None:
        """Mark the pairs of a case that was really checked as covered.

        A case with an unusual option covers nothing, because a fault in it would only have warned.
        """
        if not self.spec.is_unusual(case):
            pairs = self._combinations(self.spec.in_force(case.options), 2)
            self._uncovered -= pairs
            self.open -= pairs
            self._triples |= self._combinations(case.options, 3)

    def promise(self, case: Case) -> None:
        """Until `settle`, draw as if this case, which has not run yet, had covered its pairs."""
        if not (self.spec.is_unusual(case) or case.has_empty_rows):
            self._promised |= self._open_in(case.options)
            self.open -= self._promised
            self._triples |= self._combinations(case.options, 3)

    def settle(self) -> None:
        """Open the promised pairs again. Those that a case really checks are then covered."""
        self.open |= self._promised
        self._promised = set()

    def tried(self, case: Case) -> None:
        """Count one try for each open pair of a case that was drawn to cover some."""
        for pair in self._open_in(case.options):
            self._tries[pair] += 1
            if self._tries[pair] == MOST_TRIES:
                self.open.remove(pair)
