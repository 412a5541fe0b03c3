"""Finds the release in which a finding appears or disappears, by replaying its witness."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from itertools import pairwise
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import Version

from seqcheck.checking.replay import NOT_OFFERED, jobs_for, replay_each
from seqcheck.checking.session import GivenTarget, Session
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import parse_pins
from seqcheck.regressions.matching import same_cause


class Answer(NamedTuple):
    shows: bool | None
    """None where the release cannot be installed, or cannot judge the witness."""
    why: str = ""


@dataclass
class Trail:
    """All that is known of one finding."""

    number: int
    finding: Result
    answers: dict[Version, Answer] = field(default_factory=dict)
    changed: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The companions that differ across the boundary."""
    confirmed: bool | None = None
    """Whether the boundary stays with those held fixed. None if they cannot be."""

    @property
    def boundary(self) -> tuple[Version, Version] | None:
        """The closest two releases that are known to differ."""
        judged = [(v, a.shows) for v, a in sorted(self.answers.items()) if a.shows is not None]
        pairs = pairwise(judged)
        return next(((one, two) for (one, was), (two, now) in pairs if was != now), None)

    def untried(self, candidates: Sequence[Version]) -> list[Version]:
        if self.boundary is None:
            return []
        low, high = self.boundary
        return [v for v in candidates if low < v < high and v not in self.answers]


@dataclass(frozen=True, kw_only=True)
class Bisection:
    session: Session
    package: str
    held: tuple[str, ...] = ()
    """The user's pins of other packages."""
    target: str | None = None
    code: Mapping[str, Value] = field(default_factory=dict)
    say: Callable[[str], None]

    def run(self, findings: Mapping[int, Result], good: Version, bad: Version) -> list[Trail]:
        """Findings share each release that is installed, for as long as it can narrow them."""
        jobs = jobs_for(list(findings.values()), self.target, self.code)
        named = {n: job.target for n, job in zip(findings, jobs, strict=True) if job}
        trails = [Trail(n, replace(findings[n], target=t)) for n, t in named.items()]
        candidates = releases.between(self.package, *sorted((good, bad)))
        self.say(
            f"{len(candidates)} releases of {self.package}, {candidates[0]} to {candidates[-1]}"
        )
        self._try(bad, trails)
        self._try(good, [t for t in trails if t.answers[bad].shows is not None])
        for trail in trails:
            while left := trail.untried(candidates):
                middle = left[len(left) // 2]
                self._try(middle, [t for t in trails if middle in t.untried(candidates)])
        for trail in trails:
            self._confirm(trail)
        return trails

    def _pins(self, version: Version, *more: str) -> tuple[str, ...]:
        return parse_pins([f"{self.package}=={version}", *self.held, *more])

    def _try(self, version: Version, trails: Sequence[Trail]) -> None:
        for target in dict.fromkeys(trail.finding.target for trail in trails):
            group = [trail for trail in trails if trail.finding.target == target]
            answers = self._answers([trail.finding for trail in group], self._pins(version))
            for trail, answer in zip(group, answers, strict=True):
                trail.answers[version] = answer
                said = {True: "shows", False: "does not show", None: "cannot be judged"}
                self.say(f"{self.package} {version}: finding {trail.number} {said[answer.shows]}")

    def _answers(self, findings: Sequence[Result], pins: tuple[str, ...]) -> list[Answer]:
        target = findings[0].target
        try:
            replayed = replay_each(self.session, findings, target=target, code=self.code, pins=pins)
        except CannotCheck as error:
            return [Answer(None, str(error))] * len(findings)
        return list(map(_answer, findings, replayed))

    def _confirm(self, trail: Trail) -> None:
        """Each release came with the companions of its day, and one of those may be the cause."""
        if trail.boundary is None:
            return
        low, high = trail.boundary
        installed = {version: self._installed(trail.finding, version) for version in (low, high)}
        trail.changed = {
            name: (installed[low][name], installed[high][name])
            for name in sorted(installed[low].keys() & installed[high].keys() - {self.package})
            if installed[low][name] != installed[high][name]
        }
        if not trail.changed:
            trail.confirmed = True
            return
        for version, lender in ((high, low), (low, high)):
            self.say(f"{self.package} {version}, with the companions of {lender}")
            companions = (f"{name}=={installed[lender][name]}" for name in trail.changed)
            (answer,) = self._answers([trail.finding], self._pins(version, *companions))
            if answer.shows is not None:
                trail.confirmed = answer.shows == trail.answers[version].shows
                return

    def _installed(self, finding: Result, version: Version) -> dict[str, str]:
        assert finding.witness is not None
        libraries = GivenTarget(finding.target).libraries(finding.witness.layout, finding.settings)
        overlay = environment(self._pins(version), libraries, self.say).overlay
        found = metadata.distributions(path=[str(overlay)])
        return {canonicalize_name(package.name): package.version for package in found}


def _answer(finding: Result, replayed: Result) -> Answer:
    if replayed.status == "passed":
        return Answer(False)
    if replayed.cause == NOT_OFFERED:
        return Answer(False, replayed.message)
    if replayed.is_finding and replayed.cause and same_cause(finding, replayed):
        return Answer(True)
    # Another crash, or another fault of the same rule, may hide it.
    return Answer(None, replayed.message)


def explain(trail: Trail, package: str, good: Version, bad: Version) -> Iterator[str]:
    answers = trail.answers
    if trail.boundary is None:
        for version in (bad, good):
            if answers[version].shows is None:
                yield f"{package} {version} cannot judge it. {_short(answers[version])}"
                return
        both = (
            f"both {package} {good} and" if answers[bad].shows else f"neither {package} {good} nor"
        )
        yield f"It shows in {both} {bad}."
        return
    low, high = trail.boundary
    shows = answers[high].shows
    unjudged = [v for v, answer in sorted(answers.items()) if answer.shows is None]
    suspects = " or ".join(str(v) for v in (*unjudged, high) if low < v <= high)
    yield (
        f"It {'appears' if shows else 'disappears'} in {package} {suspects}. "
        f"The last release {'without' if shows else 'with'} it is {low}."
    )
    if answers[good].shows:
        yield f"It is {good} that shows it, and not {bad}."
    if (without := answers[low if shows else high]).why:
        yield f"In {low if shows else high}: {_short(without)}"
    for version in unjudged:
        yield f"Stepped over {version}. {_short(answers[version])}"
    changed = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in trail.changed.items())
    if not changed:
        yield "Confirmed: no companion package changed between the two."
    elif trail.confirmed:
        yield f"Confirmed with these companions held fixed: {changed}."
    elif trail.confirmed is None:
        yield f"Not confirmed: these companions changed too, and cannot be held fixed: {changed}."
    else:
        yield f"Not confirmed: it follows a companion, and not {package}. These changed: {changed}."


def _short(answer: Answer) -> str:
    return " ".join(answer.why.split())[:300]
