"""Finds the release in which a finding appears or disappears, by replaying its witness."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

from packaging.version import Version

from seqcheck.command import runner
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.core.result import Result, group_by
from seqcheck.core.trained import RULE
from seqcheck.environments import releases
from seqcheck.environments.building import environment
from seqcheck.environments.pins import SHARED, Pins, installed_in, parse_pins
from seqcheck.report.console import note
from seqcheck.report.replays import code_settings
from seqcheck.search.replay import NOT_OFFERED, clears, jobs_for, same_cause
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets import catalogue
from seqcheck.upgrades.rerunning import Rerunner
from seqcheck.upgrades.what_changed import beside_a_search, changes_between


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
    verdicts: dict[Version, ReleaseVerdict] = field(default_factory=dict)
    changed: dict[str, tuple[str, str]] = field(default_factory=dict)
    """The other packages whose versions differ across the boundary."""
    confirmed: bool | None = None
    """Whether the boundary stays with those packages held fixed. None if they cannot be held."""

    @property
    def boundary(self) -> tuple[Version, Version] | None:
        """The closest two releases that are known to differ."""
        judged = [(v, a.shows) for v, a in sorted(self.verdicts.items()) if a.shows is not None]
        for (low, was), (high, now) in pairwise(judged):
            if was != now:
                return low, high
        return None

    def untried(self, candidates: Sequence[Version]) -> list[Version]:
        """Return the releases inside the boundary that have not been run."""
        if self.boundary is None:
            return []
        low, high = self.boundary
        return [v for v in candidates if low < v < high and v not in self.verdicts]


@dataclass(frozen=True)
class Bisection:
    """Runs findings on the releases of one package, to find where each appears or disappears."""

    session: Session
    rerunner: Rerunner
    package: str
    pins: Pins
    """The user's pins of other packages."""
    target: str | None
    """The user's code that may be imported."""
    like: Report | None
    """The report whose job, or whose cases, show the changes that are bisected too."""
    _reports: dict[Pins, Report] = field(default_factory=dict)

    def run(self, findings: Mapping[int, Result], good: Version, bad: Version) -> list[History]:
        """Bisect all findings together, so each installed release serves all that it can narrow."""
        histories = [History(*each) for each in self._named(findings).items()]
        candidates = releases.between(self.package, *sorted((good, bad)))
        note(f"{len(candidates)} releases of {self.package}, {candidates[0]} to {candidates[-1]}")
        if self.like:
            self._reports[()] = self._trained(self._pins(good))
            changes = changes_between(self._reports[()], self._trained(self._pins(bad)))
            first = max(findings, default=0) + 1
            histories += [History(*each) for each in enumerate(changes, start=first)]
        self._judge(bad, histories)
        self._judge(good, [h for h in histories if h.verdicts[bad].shows is not None])
        for history in histories:
            while left := history.untried(candidates):
                middle = left[len(left) // 2]
                self._judge(middle, [h for h in histories if middle in h.untried(candidates)])
        for history in histories:
            self._confirm(history)
        return histories

    def _named(self, findings: Mapping[int, Result]) -> Mapping[int, Result]:
        """Return the findings that may be run, each with the target that the user named."""
        if self.rerunner.command:
            return findings
        jobs = jobs_for(list(findings.values()), self.target, self.rerunner.code)
        named = zip(findings, jobs, strict=True)
        return {n: replace(findings[n], target=job.target) for n, job in named if job}

    def _pins(self, version: Version, *more: str) -> Pins:
        return parse_pins([f"{self.package}=={version}", *self.pins, *more])

    def _judge(self, version: Version, histories: Sequence[History]) -> None:
        """Run the findings on one release, and record the verdicts."""
        for group in group_by(
            histories, lambda h: (h.finding.target, h.finding.rule == RULE)
        ).values():
            verdicts = self._verdicts([history.finding for history in group], self._pins(version))
            for history, verdict in zip(group, verdicts, strict=True):
                history.verdicts[version] = verdict
                wording = {True: "shows", False: "does not show", None: "cannot be judged"}
                note(f"{self.package} {version}: finding {history.number} {wording[verdict.shows]}")

    def _verdicts(self, findings: Sequence[Result], pins: Pins) -> list[ReleaseVerdict]:
        """Return whether each finding shows under these pins."""
        try:
            if findings[0].rule == RULE:
                found = changes_between(self._reports[()], self._trained(pins))
                shown = {(each.target, each.cause) for each in found}
                return [ReleaseVerdict((each.target, each.cause) in shown) for each in findings]
            again = self.rerunner.replay(self.session, findings, pins, findings[0].target)
        except CannotCheck as error:
            return [ReleaseVerdict(None, str(error))] * len(findings)
        return list(map(_verdict, findings, again))

    def _trained(self, pins: Pins) -> Report:
        """Return a report of what is trained under these pins, or raise `CannotCheck`."""
        if pins not in self._reports:
            self._reports[pins] = self._train(pins)
        report = self._reports[pins]
        if not report.trained:
            why = next((r.message for r in report.results if r.status == "error"), "")
            raise CannotCheck(f"Nothing is known of what is trained on {pins[0]}. {why}")
        return report

    def _train(self, pins: Pins) -> Report:
        assert self.like is not None
        results = self.like.results
        if self.rerunner.command:
            same = self.rerunner.run_options(self.session)
            return runner.run(pins=pins, settings=results[0].settings, max_examples=1, **same)
        # A report alone chooses no code to import.
        with_code = {result.target for result in results if code_settings(result)}
        allowed = {self.target, *catalogue.built_ins()} - with_code
        own = tuple(replace(result, pins=pins) for result in results if result.target in allowed)
        return Report(results=own, trained=tuple(beside_a_search(self.session, own, self.like, 0)))

    def _confirm(self, history: History) -> None:
        """Check that the boundary stays when the dependencies are held fixed across it.

        Each release comes with the dependencies of its date, and one of them may be the real cause.
        """
        if history.boundary is None:
            return
        low, high = history.boundary
        old = self._installed(history.finding, low)
        new = self._installed(history.finding, high)
        history.changed = {
            name: (old[name], new[name])
            for name in sorted(old.keys() & new.keys() - {self.package, *SHARED})
            if old[name] != new[name]
        }
        if not history.changed:
            history.confirmed = True
            return
        for version, other, installed in ((high, low, old), (low, high, new)):
            note(f"{self.package} {version}, with the dependencies of {other}")
            dependencies = (f"{name}=={installed[name]}" for name in history.changed)
            (verdict,) = self._verdicts([history.finding], self._pins(version, *dependencies))
            if verdict.shows is not None:
                history.confirmed = verdict.shows == history.verdicts[version].shows
                return

    def _installed(self, finding: Result, version: Version) -> dict[str, str]:
        """Return the version of each package in the environment of one release."""
        if command := self.rerunner.command:
            libraries = runner.libraries(command)
        else:
            layout = (finding.witness or finding).layout
            libraries = GivenTarget(finding.target).libraries(layout, finding.settings)
        overlay = environment(self._pins(version), libraries, note, own_numpy=bool(command)).overlay
        return {name: each.version for name, each in installed_in(overlay).items()}


def _verdict(finding: Result, replayed: Result) -> ReleaseVerdict:
    """Return whether a finding shows, given the result of running it again."""
    if clears(replayed, finding):
        return ReleaseVerdict(False)
    if replayed.cause == NOT_OFFERED:
        return ReleaseVerdict(False, replayed.message)
    if replayed.is_finding and replayed.cause and same_cause(finding, replayed):
        return ReleaseVerdict(True)
    # A crash may hide the finding.
    return ReleaseVerdict(None, replayed.message)


def explain(history: History, package: str, good: Version, bad: Version) -> Iterator[str]:
    """Yield the sentences that say where a finding changes, and how sure that is."""
    verdicts = history.verdicts
    if history.boundary is None:
        for version in (bad, good):
            if verdicts[version].shows is None:
                yield f"{package} {version} cannot judge it. {_short(verdicts[version])}"
                return
        both = (
            f"both {package} {good} and" if verdicts[bad].shows else f"neither {package} {good} nor"
        )
        yield f"It shows in {both} {bad}."
        return
    low, high = history.boundary
    shows = verdicts[high].shows
    unjudged = [v for v, verdict in sorted(verdicts.items()) if verdict.shows is None]
    suspects = " or ".join(str(v) for v in (*unjudged, high) if low < v <= high)
    yield (
        f"It {'appears' if shows else 'disappears'} in {package} {suspects}. "
        f"The last release {'without' if shows else 'with'} it is {low}."
    )
    if verdicts[good].shows:
        yield f"It is {good} that shows it, and not {bad}."
    without = low if shows else high
    if verdicts[without].why:
        yield f"In {without}: {_short(verdicts[without])}"
    for version in unjudged:
        yield f"Skipped {version}. {_short(verdicts[version])}"
    changed = ", ".join(f"{name} {old} -> {new}" for name, (old, new) in history.changed.items())
    if not changed:
        yield "Confirmed: no dependency changed between the two."
    elif history.confirmed:
        yield f"Confirmed with these dependencies held fixed: {changed}."
    elif history.confirmed is None:
        yield f"Not confirmed: these dependencies changed too, and cannot be pinned: {changed}."
    else:
        yield f"Not confirmed: it follows a dependency, not {package}. These changed: {changed}."


def _short(verdict: ReleaseVerdict) -> str:
    return " ".join(verdict.why.split())[:300]
