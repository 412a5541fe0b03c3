"""Which parameters on different ranks are copies of one, and what became of each in training."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from seqcheck.core.explain import listed
from seqcheck.trace.events import Event, Job
from seqcheck.trace.stages import Place


class Copy(NamedTuple):
    rank: int
    name: str


class Identity(NamedTuple):
    """What all the copies of a parameter have in common."""

    stage: int
    name: str
    start: tuple[int, ...]


class Replicas:
    """Copies are the parameters of one stage that have the same name and the same first values.

    A parameter that starts as a constant, such as a bias, goes by the other ones of its module. An
    embedding is also one with a later stage's parameter that starts with its values. Experts that
    are declared to lie on different EP ranks are no copies, however they start.
    """

    def __init__(self, job: Job, places: Mapping[int, Place]) -> None:
        self.places = {process.rank: places.get(process.rank, Place()) for process in job}
        self.facts = {
            Copy(process.rank, name): facts
            for process in job
            for name, facts in process.parameters.items()
        }
        by_module: dict[tuple[int, int], list[int]] = defaultdict(list)
        for copy, facts in self.facts.items():
            if _is_told_by_value(facts):
                by_module[copy.rank, facts["module"]].append(facts["start"])
        self.identities: dict[Copy, Identity] = {}
        for copy, facts in self.facts.items():
            stage, tp = self.places[copy.rank]
            own = by_module[copy.rank, facts["module"]]
            start = [facts["start"]] if _is_told_by_value(facts) else own
            # Megatron marks a weight as split even where it is split over one rank.
            split = [tp] if facts.get("is_split") and not start else []
            slices = facts.get("slice") or []
            experts = [facts["expert_rank"]] if facts.get("expert_rank") else []
            self.identities[copy] = Identity(stage, copy.name, (*start, *split, *slices, *experts))
        tables = {self.identities[c].start: c for c, f in self.facts.items() if f.get("is_table")}
        for copy, identity in self.identities.items():
            table = tables.get(identity.start)
            is_later = table and identity.stage > self.places[table.rank].stage
            if table and is_later and _is_told_by_value(self.facts[copy]):
                self.identities[copy] = self.identities[table]
        self.copies: dict[Identity, list[Copy]] = defaultdict(list)
        for copy, identity in self.identities.items():
            self.copies[identity].append(copy)

    def unequal_peers(self) -> Iterator[tuple[Copy, Copy]]:
        """Yield the parameters that DP peers hold under one name, with different first values."""
        firsts: dict[tuple[Place, str], Copy] = {}
        for copy, facts in self.facts.items():
            if _is_told_by_value(facts):
                first = firsts.setdefault((self.places[copy.rank], copy.name), copy)
                if self.facts[first]["start"] != facts["start"]:
                    yield first, copy

    def copies_of(self, identities: Iterable[Identity]) -> list[Copy]:
        return [copy for identity in identities for copy in self.copies[identity]]

    def named(self, copies: list[Copy]) -> str:
        """Return the names of some copies, and where they are, as a phrase."""
        return listed((copy.name for copy in copies), 4) + self.where(copy.rank for copy in copies)

    def where(self, ranks: Iterable[int]) -> str:
        """Return some ranks and their stages as a phrase, or nothing in a job of one rank."""
        if len(self.places) == 1:
            return ""
        stages = {rank: self.places[rank].stage for rank in ranks}
        has_stages = any(place.stage for place in self.places.values())
        of_stages = f" ({_numbered('stage', {*stages.values()})})" if has_stages else ""
        return f" on {_numbered('rank', {*stages})}{of_stages}"


def _is_told_by_value(facts: Event) -> bool:
    return facts.get("start") is not None and not facts["is_constant"]


def _numbered(noun: str, numbers: set[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {listed(sorted(numbers))}"


class Drift(NamedTuple):
    one: Copy
    other: Copy
    step: int
    """The step after which they first differed, which is 0 if they did from the start."""
    is_at_the_end: bool
    """It was seen as the process ended, when a trainer may not have spread its last update."""


class WeightHistory:
    """Follows the checksums of all parameters from step to step, and keeps only what they show."""

    def __init__(self) -> None:
        self.moved: set[Copy] = set()
        self.held: set[Copy] = set()
        """Those that an optimizer was seen to hold."""
        self.drifts: dict[Identity, Drift] = {}
        self.steps: Counter[Copy] = Counter()
        """For each copy, the steps since its first gradient whose outcome was seen."""
        self.rates: dict[Copy, float] = {}
        """Its highest learning rate in those steps, if an optimizer may hold it."""
        self._checksums: dict[Copy, int] = {}
        self._pending: dict[int, tuple[int, Mapping[str, float] | None]] = {}

    def note_weights(
        self,
        replicas: Replicas,
        step: int,
        checksums: Mapping[int, Mapping[str, int]],
        *,
        is_at_the_end: bool,
    ) -> None:
        """Record each rank's weights as they were before a step."""
        firsts: dict[tuple[Identity, str], Copy] = {}
        for rank, own in checksums.items():
            taken, rates = self._pending.pop(rank, (0, None))
            for name, checksum in own.items():
                copy = Copy(rank, name)
                if (facts := replicas.facts.get(copy)) is None:
                    continue
                if self._checksums.get(copy, checksum) != checksum:
                    self.moved.add(copy)
                self._checksums[copy] = checksum
                if facts.get("gradient_since", step) <= taken:
                    self.steps[copy] += 1
                    rate = 1.0 if rates is None else rates.get(name, rates.get(""))
                    if rate is not None:
                        self.rates[copy] = max(rate, self.rates.get(copy, 0.0))
                identity = replicas.identities[copy]
                first = firsts.setdefault((identity, str(facts["shard"])), copy)
                if self._checksums[first] != checksum:
                    self.drifts.setdefault(identity, Drift(first, copy, step - 1, is_at_the_end))

    def note_step(self, rank: int, step: int, rates: Mapping[str, float] | None) -> None:
        """Record that a rank took a step, at these learning rates, or by hand."""
        self._pending[rank] = (step, rates)
        self.held.update(Copy(rank, name) for name in rates or ())
