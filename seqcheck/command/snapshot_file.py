"""The file in which `--snapshot` keeps what a command trains. It is TOML, with a line a record."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.core.trained import LABELS, RULE, BeforeAndAfter, Trained
from seqcheck.rules.tally import results_of
from seqcheck.rules.training_unchanged import training_unchanged

_HEADING = "# A seqcheck snapshot: what a command trains."
_ACCEPT = "seqcheck run --update-snapshot, or pytest --seqcheck-update"
_PREAMBLE = f"""{_HEADING}
# To accept a change: {_ACCEPT}.
# A record is: name | steps | its tokens by role, with their weights in the step | digests.
"""
_FIELDS = ("source", "is_complete", "is_half", "attention", "tokens", "labels", "rest")


@dataclass(frozen=True, kw_only=True)
class _Stored:
    __pydantic_config__ = files.STRICT

    schema: int
    jobs: int
    """It shows a file that was cut short."""
    job: tuple[Trained, ...]


class SnapshotFile:
    """Reads the file at once, so that a bad one is refused before the command runs."""

    def __init__(self, path: files.PathLike, update: bool) -> None:
        self._path = Path(path)
        self._update = update
        self._old: Sequence[Trained] = ()
        if not update and not self._path.exists():
            raise CannotCheck(f"There is no snapshot {path}. Write it with {_ACCEPT}.")
        if update:
            files.check_writable(path)
        if not update or self._path.exists():
            try:
                self._old = self._read()
            except CannotCheck as error:
                if not update:
                    raise CannotCheck(f"{error} Restore it, or write it with {_ACCEPT}.") from None
                self._require_replaceable(error)

    def _read(self) -> Sequence[Trained]:
        data = files.read_toml(self._path, "snapshot")
        jobs = data.get("job")
        if not isinstance(jobs, list) or not all(isinstance(job, dict) for job in jobs):
            raise CannotCheck(f"{self._path} is no snapshot, or was cut short: it has no [[job]].")
        if data.get("jobs") != len(jobs) or not all("records" in job for job in jobs):
            raise CannotCheck(f"The snapshot {self._path} was cut short.")
        data["job"] = [{"target": "", **job} for job in jobs]
        stored = files.validate(_Stored, data, f"The snapshot {self._path}")
        if not all(map(_adds_up, stored.job)):
            raise CannotCheck(
                f"The lines of the snapshot {self._path} do not add up to its totals."
            )
        return stored.job

    def _require_replaceable(self, error: CannotCheck) -> None:
        """A damaged snapshot is replaced. Any other file, and a newer format, is left alone."""
        start = self._path.read_bytes()[:400].replace(b"\0", b"")
        is_ours = _HEADING.encode() in start or not start.strip()
        if not is_ours or "Upgrade seqcheck" in str(error):
            raise CannotCheck(f"{error} It was not overwritten.")

    def results(self, trained: Sequence[Trained], base: Result, has_error: bool) -> list[Result]:
        """Compare the run with the file, or bring the file up to date."""
        base = replace(base, rule=RULE, cases=1)
        if has_error or not trained:
            what = "updated" if self._update else "compared"
            why = "could not be checked" if has_error else "has no labels that can be read"
            message = f"The snapshot was not {what}, since the command {why}."
            return [replace(base, status="error", cause="no snapshot", message=message)]
        found = list(self._differences(trained, base))
        if self._update and found:
            files.write_text(self._path, _as_toml(trained))
            return [replace(base, readings=(*base.readings, f"wrote the snapshot {self._path}"))]
        hint = f"\nIf that is meant, accept it: {_ACCEPT}."
        found[-1:] = [replace(last, message=last.message + hint) for last in found[-1:]]
        return found or [base]

    def _differences(self, trained: Sequence[Trained], base: Result) -> Iterator[Result]:
        for old, new in zip(self._old, trained, strict=False):
            if (old.source, old.is_complete) != (new.source, new.is_complete):
                message = "The snapshot is of other records, or of another --seed or --steps."
                yield replace(base, status="failed", cause="other records", message=message)
                continue
            if unread := _unread(old, new):
                message = f"The snapshot holds {unread}, which could not be read in this run."
                yield replace(base, status="error", cause="not compared", message=message)
            shown = new.without_text() if new.private else new
            results = results_of([BeforeAndAfter(old, shown)], [training_unchanged], base)
            yield from (result for result in results if result.is_finding)
        if len(self._old) != len(trained):
            message = f"The command ran {len(self._old)} jobs, and now runs {len(trained)}."
            yield replace(base, status="failed", cause="jobs", message=message)


def _adds_up(job: Trained) -> bool:
    records = job.parsed_records
    totals = (sum(each.kept for each in records), sum(each.count(*LABELS) for each in records))
    steps = {step for each in records for step in each.steps}
    has_steps = len(steps) <= len(job.steps) and all(s.gradient != 0 for s in job.parsed_steps)
    return bool(records) and has_steps and (bool(job.rest) or totals == (job.tokens, job.labels))


def _unread(old: Trained, new: Trained) -> str:
    """Return what the snapshot holds and the run could not read, or an empty string."""
    if old.attention and not new.attention:
        return "what a token sees"
    sizes = [any(step.gradient for step in each.parsed_steps) for each in (old, new)]
    return "the size of the gradient" if sizes == [True, False] else ""


def _as_toml(jobs: Sequence[Trained]) -> str:
    text = [f"{_PREAMBLE}schema = {files.SCHEMA}", f"jobs = {len(jobs)}"]
    for job in jobs:
        text.append("\n[[job]]")
        given = {name: getattr(job, name) for name in _FIELDS}
        text += [f"{name} = {json.dumps(value)}" for name, value in given.items() if value != ""]
        for name in ("steps", "records"):
            text += [f"{name} = [", *(f"  {json.dumps(line)}," for line in getattr(job, name)), "]"]
    return "\n".join(text) + "\n"
