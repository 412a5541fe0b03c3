"""The folder of a matrix run: each finished cell, each rank's log, and the report so far."""

import hashlib
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.core.version import __version__
from seqcheck.environments.pins import FAMILY
from seqcheck.matrix.plan import Planned
from seqcheck.targets.driver import versions


class Store:
    def __init__(self, folder: Path, cells: Sequence[Planned], device: str) -> None:
        self.folder, self.report = folder.absolute(), folder / "report.json"
        files.check_writable(self.report)
        setting = repr((__version__, device, versions("torch", *FAMILY.values())))
        self._prints: dict[str, str] = {}
        for planned in cells:
            source = self._prints.get(planned.cell.replays or "")
            self._prints[planned.name] = _digest(repr((setting, source, planned, _inputs(planned))))

    def kept(self, planned: Planned) -> list[Result] | None:
        """The results of an earlier run of this very cell, unless that could not check it."""
        with suppress(CannotCheck):
            results = Report.load(self._file(planned)).results
            return None if any(r.status == "error" for r in results) else list(results)
        return None

    def keep(self, planned: Planned, results: Sequence[Result]) -> None:
        file = self._file(planned)
        Report(seed=planned.cell.seed, results=tuple(results)).save(file)
        for outdated in file.parent.glob(f"{_slug(planned.name)}@*.json"):
            if outdated != file:
                outdated.unlink(missing_ok=True)

    def fresh_logs(self, planned: Planned) -> Path:
        logs = self.folder / "logs" / _slug(planned.name)
        shutil.rmtree(logs, ignore_errors=True)
        return logs

    def _file(self, planned: Planned) -> Path:
        return self.folder / "cells" / f"{_slug(planned.name)}@{self._prints[planned.name]}.json"


def _inputs(planned: Planned) -> list[bytes]:
    """The files that a cell names. What those import is not followed."""
    cell = planned.cell
    names = ((cell.target or "").rpartition(":")[0], cell.known, cell.accelerate)
    return [Path(name).read_bytes() for name in names if name and Path(name).is_file()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _slug(name: str) -> str:
    """A file name that no other cell's name gives."""
    plain = re.sub(r"[^\w.=,-]+", "-", name).strip(".-")[:80]
    return plain if plain == name else f"{plain}-{_digest(name)[:6]}"
