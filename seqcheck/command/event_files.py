"""The folder in which the processes of one run write their events."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqcheck.observer.files import INTACT
from seqcheck.trace.events import ObservedProcess


class Events:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / INTACT).touch()

    @property
    def is_intact(self) -> bool:
        """Whether every event of the observer was written, and is still there."""
        return (self.folder / INTACT).exists()

    def processes(self) -> dict[str, ObservedProcess]:
        """Return the observed processes by name, in the order in which they last reported."""
        if not self.is_intact:
            return {}
        files = sorted(self.folder.glob("*.jsonl"), key=lambda file: file.stat().st_mtime_ns)
        return {file.stem: ObservedProcess.in_file(file) for file in files}

    def stand_ins(self) -> list[str]:
        """Return the stand-ins for a GPU that any process called."""
        files = self.folder.glob("*.stand-ins")
        return sorted({line for file in files for line in file.read_text().splitlines()})

    def reward_calls(self) -> list[list[Any]]:
        """Return the calls of `{reward}` that each process made."""
        lines = (file.read_text().split("\n")[:-1] for file in self.folder.glob("*.rewards"))
        return [list(map(json.loads, each)) for each in lines]

    def snapshots(self) -> set[int]:
        """Return the ids of the paused copies of processes."""
        found = set()
        for file in self.folder.glob("*.snapshot"):
            with suppress(OSError, ValueError):
                found.add(json.loads(file.read_text())["pid"])
        return found

    def trainers(self) -> set[str]:
        """Return the names of the processes that have begun to train."""
        return {file.stem for file in self.folder.glob("*.trains")}

    def is_done(self) -> bool:
        """Whether every rank has taken the steps that were asked for, or events have been lost.

        Ranks on a machine that does not share the folder are not waited for.
        """
        if not self.is_intact:
            return True
        stopped = [file.read_text() for file in self.folder.glob("*.stopped")]
        if not stopped or not all(stopped):
            return False
        return len(stopped) >= min(int(stopped[0]), len(self.trainers()))
