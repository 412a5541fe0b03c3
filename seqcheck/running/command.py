"""Runs a command to its end or to a deadline, and leaves no process behind."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from seqcheck.core.errors import CannotCheck
from seqcheck.ranks.lifetime import adopt_orphans, fork, how_it_ended, kill_descendants

_TAIL_LINES, _TAIL_BYTES = 25, 1 << 16


@dataclass(frozen=True)
class Ending:
    problem: str = ""
    """What went wrong with the command, as a sentence."""
    cause: str = ""
    stopped: bool = False
    """seqcheck ended it, after the steps that were asked for."""

    @property
    def is_whole(self) -> bool:
        return not self.problem and not self.stopped


def execute(
    words: Sequence[str],
    variables: Mapping[str, str],
    log: Path,
    deadline: float,
    is_done: Callable[[], bool],
) -> Ending:
    if not shutil.which(words[0], path=variables["PATH"]):
        why = "cannot be executed" if os.path.exists(words[0]) else "was not found"
        hint = f" Try `python {words[0]}`." if words[0].endswith(".py") else ""
        hint = " Put `env` before variables." if "=" in words[0] else hint
        hint = " Give its words apart, not in quotes." if " " in words[0] else hint
        raise CannotCheck(f"The command {words[0]!r} {why}.{hint}")
    outcome = log.with_name("outcome")

    def keep() -> None:
        """As the parent of every orphan, this process can find even those that left the session."""
        adopt_orphans()
        try:
            with log.open("wb") as output:
                code = subprocess.call(
                    words, env=variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
                )
            outcome.write_text(how_it_ended(code) if code else "")
        except OSError as error:
            outcome.write_text(f"could not be started: {error.strerror}")
        kill_descendants()

    keeper, end, running = fork(keep), time.monotonic() + deadline, True
    try:
        while running := not os.waitpid(keeper, os.WNOHANG)[0]:
            if is_done():
                return Ending(stopped=True)
            if time.monotonic() > end:
                problem = f"The command hangs, or is slow: it had not ended after {deadline:g} s."
                return Ending(f"{problem} --deadline gives it longer.", "hang")
            time.sleep(0.02)
    finally:
        if running:
            os.kill(keeper, signal.SIGTERM)
            os.waitpid(keeper, 0)
    how = outcome.read_text() if outcome.exists() else "was killed"
    return Ending(f"The command failed: it {how}.", "failed") if how else Ending()


def tail(log: Path) -> str:
    """The end of the command's output. A progress bar counts as its last state."""
    with log.open("rb") as file:
        file.seek(max(log.stat().st_size - _TAIL_BYTES, 0))
        text = file.read().decode(errors="replace")
    lines = [line.rstrip().rpartition("\r")[2][:300] for line in text.split("\n") if line.strip()]
    if not lines:
        return "It printed nothing."
    # A launcher's account of a rank's death would push the rank's own error out of sight.
    own = [n for n, line in enumerate(lines) if "torch/distributed/elastic/" in line]
    errors = [n for n in own if lines[n].startswith(("E", "W"))]
    if errors and errors[0]:
        lines = [*lines[: errors[0]][5 - _TAIL_LINES :], "...", *lines[-4:]]
    return "\n".join(["The end of its output:", *lines[-_TAIL_LINES:]])
