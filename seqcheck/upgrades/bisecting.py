"""Finds the release in which a finding appears or disappears, by replaying its witness."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

from packaging.version import Version

from seqcheck.command import runner
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import Pins, installed_in, parse_pins
from seqcheck.search.replay import NOT_OFFERED, jobs_for, replay_each
from seqcheck.search.session import GivenTarget, Session
from seqcheck.upgrades.diffing import same_cause


class ReleaseVerdict(NamedTuple):
    """Whether one release has a finding."""

    shows: bool | None
    """None where the release cannot be installed, or cannot judge the witness."""
    why: str = ""


@dataclass
class History:
    """The bisection of one finding."""

    number: int
    finding: Result
    probes: dict[Version, ReleaseVerdict] = field(default_factory=dict)
    changed: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The other packages whose versions differ across the boundary."""
    confirmed: bool | None = None
    """Whether the boundary stays with those packages held fixed. None if they cannot be held."""

    @property
    def boundary(self) -> tuple[Version, Version] | None:
        """The closest two releases that are known to differ."""
        judged = [(v, a.shows) for v, a in sorted(self.probes.items()) if a.shows is not None]
        pairs = pairwise(judged)
        return next(((one, two) for (one, was), (two, now) in pairs if was != now), None)

    def untried(self, candidates: Sequence[Version]) -> list[Version]:
        if self.boundary is None:
            return []
        low, high = self.boundary
        return [v for v in candidates if low < v < high and v not in self.probes]


@dataclass(frozen=True, kw_only=True)
class Bisection:
    session: Session
    package: str
    held: Pins = ()
    """The user's pins of other packages."""
    target: str | None = None
    code: Mapping[str, Value] = field(default_factory=dict)
    log: Callable[[str], None]

    def run(self, findings: Mapping[int, Result], good: Version, bad: Version) -> list[History]:
        """Bisect all findings together, so each installed release serves all that it can narrow."""
        histories = [History(n, finding) for n, finding in self._named(findings).items()]
        candidates = releases.between(self.package, *sorted((good, bad)))
        self.log(
            f"{len(candidates)} releases of {self.package}, {candidates[0]} to {candidates[-1]}"
        )
        self._try(bad, histories)
        self._try(good, [h for h in histories if h.probes[bad].shows is not None])
        for history in histories:
            while left := history.untried(candidates):
                middle = left[len(left) // 2]
                self._try(middle, [h for h in histories if middle in h.untried(candidates)])
        for history in histories:
            self._confirm(history)
        return histories

    def _named(self, findings: Mapping[int, Result]) -> dict[int, Result]:
        """Return the findings that may be run, each with the target that the user named."""
        jobs = zip(findings, jobs_for(list(findings.values()), self.target, self.code), strict=True)
        return {n: replace(findings[n], target=job.target) for n, job in jobs if job}

    def _libraries(self, finding: Result) -> tuple[str, ...]:
        assert finding.witness is not None
        return GivenTarget(finding.target).libraries(finding.witness.layout, finding.settings)

    def _pins(self, version: Version, *more: str) -> Pins:
        return parse_pins([f"{self.package}=={version}", *self.held, *more])

    def _try(self, version: Version, histories: Sequence[History]) -> None:
        for target in dict.fromkeys(history.finding.target for history in histories):
            group = [history for history in histories if history.finding.target == target]
            probes = self._probe([history.finding for history in group], self._pins(version))
            for history, probe in zip(group, probes, strict=True):
                history.probes[version] = probe
                wording = {True: "shows", False: "does not show", None: "cannot be judged"}
                self.log(
                    f"{self.package} {version}: finding {history.number} {wording[probe.shows]}"
                )

    def _probe(self, findings: Sequence[Result], pins: Pins) -> list[ReleaseVerdict]:
        """Return whether each finding shows under these pins."""
        try:
            return list(map(_to_probe, findings, self._rerun(findings, pins)))
        except CannotCheck as error:
            return [ReleaseVerdict(None, str(error))] * len(findings)

    def _rerun(self, findings: Sequence[Result], pins: Pins) -> list[Result]:
        target = findings[0].target
        return replay_each(self.session, findings, target=target, code=self.code, pins=pins)

    def _confirm(self, history: History) -> None:
        """Check that the boundary stays when the dependencies are held fixed across it.

        Each release comes with the dependencies of its date, and one of them may be the real cause.
        """
        if history.boundary is None:
            return
        low, high = history.boundary
        installed = {version: self._installed(history.finding, version) for version in (low, high)}
        history.changed = {
            name: (installed[low][name], installed[high][name])
            for name in sorted(installed[low].keys() & installed[high].keys() - {self.package})
            if installed[low][name] != installed[high][name]
        }
        if not history.changed:
            history.confirmed = True
            return
        for version, other in ((high, low), (low, high)):
            self.log(f"{self.package} {version}, with the dependencies of {other}")
            dependencies = (f"{name}=={installed[other][name]}" for name in history.changed)
            (probe,) = self._probe([history.finding], self._pins(version, *dependencies))
            if probe.shows is not None:
                history.confirmed = probe.shows == history.probes[version].shows
                return

    def _installed(self, finding: Result, version: Version) -> dict[str, str]:
        overlay = environment(self._pins(version), self._libraries(finding), self.log).overlay
        return {name: each.version for name, each in installed_in(overlay).items()}


@dataclass(frozen=True, kw_only=True)
class CommandBisection(Bisection):
    """Bisects a command's findings. They have no witness, so the command runs on each release."""

    command: Sequence[str]
    options: Mapping[str, Any]
    """The arguments of `runner.run` that are the same on each release."""

    def _named(self, findings: Mapping[int, Result]) -> dict[int, Result]:
        return dict(findings)

    def _libraries(self, finding: Result) -> tuple[str, ...]:
        return runner.libraries(self.command)

    def _rerun(self, findings: Sequence[Result], pins: Pins) -> list[Result]:
        options = {**self.options, "pins": pins, "deadline": self.session.given_deadline}
        reports = {
            key: runner.run(self.command, settings=settings, **options)
            for key, settings in {repr(f.settings): f.settings for f in findings}.items()
        }
        return [_in_run(each, reports[repr(each.settings)].results) for each in findings]


def _in_run(finding: Result, results: Sequence[Result]) -> Result:
    """Return the result of a command's run that says most about the finding."""
    own = [result for result in results if result.rule == finding.rule]
    same = [result for result in own if result.is_finding and same_cause(finding, result)]
    errors = [result for result in results if result.status == "error"]
    return (same or errors or own or results)[0]


def _to_probe(finding: Result, replayed: Result) -> ReleaseVerdict:
    if replayed.status == "passed":
        return ReleaseVerdict(False)
    if replayed.cause == NOT_OFFERED:
        return ReleaseVerdict(False, replayed.message)
    if replayed.is_finding and replayed.cause and same_cause(finding, replayed):
        return ReleaseVerdict(True)
    # Another crash, or another fault of the same rule, may hide the finding.
    return ReleaseVerdict(None, replayed.message)


def explain(history: History, package: str, good: Version, bad: Version) -> Iterator[str]:
    probes = history.probes
    if history.boundary is None:
        for version in (bad, good):
            if probes[version].shows is None:
                yield f"{package} {version} cannot judge it. {_short(probes[version])}"
                return
        both = (
            f"both {package} {good} and" if probes[bad].shows else f"neither {package} {good} nor"
        )
        yield f"It shows in {both} {bad}."
        return
    low, high = history.boundary
    shows = probes[high].shows
    unjudged = [v for v, probe in sorted(probes.items()) if probe.shows is None]
    suspects = " or ".join(str(v) for v in (*unjudged, high) if low < v <= high)
    yield (
        f"It {'appears' if shows else 'disappears'} in {package} {suspects}. "
        f"The last release {'without' if shows else 'with'} it is {low}."
    )
    if probes[good].shows:
        yield f"It is {good} that shows it, and not {bad}."
    if (without := probes[low if shows else high]).why:
        yield f"In {low if shows else high}: {_short(without)}"
    for version in unjudged:
        yield f"Skipped {version}. {_short(probes[version])}"
    changed = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in history.changed.items())
    if not changed:
        yield "Confirmed: no dependency changed between the two."
    elif history.confirmed:
        yield f"Confirmed with these dependencies held fixed: {changed}."
    elif history.confirmed is None:
        yield f"Not confirmed: these dependencies changed too, and cannot be pinned: {changed}."
    else:
        yield f"Not confirmed: it follows a dependency, not {package}. These changed: {changed}."


def _short(probe: ReleaseVerdict) -> str:
    return " ".join(probe.why.split())[:300]
