"""Runs findings again under any pins, on the command or the code that the user has named."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from seqcheck.command import runner
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.result import Result
from seqcheck.environments.pins import Pins
from seqcheck.search.replay import replay_each
from seqcheck.search.session import Session


@dataclass(frozen=True, kw_only=True)
class Rerunner:
    """The options that `replay`, `compare` and `bisect` share."""

    command: Sequence[str] | None
    allow_write: Sequence[str]
    allow_host: Sequence[str]
    gpus: int | None
    device: str
    deadline: float | None
    seed: int
    code: Mapping[str, Value]
    """The settings that name code which may be imported."""
    steps: int | None = None
    launcher: str | None = None

    def __post_init__(self) -> None:
        if not self.command and (self.allow_write or self.allow_host or self.gpus):
            raise CannotCheck(
                "--allow-write, --allow-host and --gpus are for a command. Give --command."
            )

    def run_options(self, session: Session) -> dict[str, Any]:
        """Return the arguments of `runner.run` that are the same under any pins."""
        names = ("command", "allow_write", "allow_host", "deadline", "seed", "steps")
        options = {name: getattr(self, name) for name in names}
        options["_announce"] = session.progress
        return options | runner.device_options(self.device, self.gpus)

    def replay(
        self, session: Session, findings: Sequence[Result], pins: Pins, target: str | None = None
    ) -> list[Result]:
        """Run each finding's witness, and return the new results in order."""
        if self.command:
            return runner.replay(findings=findings, pins=pins, **self.run_options(session))
        return replay_each(
            session, findings, target=target, code=self.code, pins=pins, launcher=self.launcher
        )
