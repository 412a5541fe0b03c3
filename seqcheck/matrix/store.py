"""The folder of a matrix run: each finished cell, each rank's log, and the report so far."""

import hashlib
import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from seqcheck.command.workspace import files_named
from seqcheck.core import files
from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.core.result import Result
from seqcheck.core.version import __version__
from seqcheck.environments.pins import ML_LIBRARIES
from seqcheck.matrix.plan import Planned
from seqcheck.targets.driver import versions
from seqcheck.targets.user.libraries import file_digest

_IMPORTS = "imports.json"


class Store:
    def __init__(self, folder: Path, cells: Sequence[Planned], device: str) -> None:
        self.folder = folder.absolute()
        self.report = folder / "report.json"
        files.check_writable(self.report)
        installed = repr((__version__, device, versions("torch", *ML_LIBRARIES.values())))
        self._fingerprints: dict[str, str] = {}
        self._cells = {planned.name: planned for planned in cells}
        for planned in cells:
            source = self._fingerprints.get(planned.cell.replays or "")
            inputs = (installed, source, planned, _file_contents(planned))
            self._fingerprints[planned.name] = _digest(repr(inputs))

    def load(self, planned: Planned) -> list[Result] | None:
        """Return the cell's saved results, or None if its inputs changed or it had an error."""
        if self._imports_changed(planned):
            return None
        with suppress(CannotCheck):
            results = Report.load(self._file(planned)).results
            return None if any(r.status == "error" for r in results) else list(results)
        return None

    def save(self, planned: Planned, results: Sequence[Result]) -> None:
        file = self._file(planned)
        Report(seed=planned.cell.seed, results=tuple(results)).save(file)
        # The list of imports moves last, so an interrupted run's never vouches for older results.
        with suppress(OSError):
            self._imports(planned).parent.mkdir(exist_ok=True)
            (self._logs(planned) / _IMPORTS).replace(self._imports(planned))
        for outdated in file.parent.glob(f"{_slug(planned.name)}@*.json"):
            if outdated != file:
                outdated.unlink(missing_ok=True)

    def fresh_logs(self, planned: Planned) -> Path:
        logs = self._logs(planned)
        shutil.rmtree(logs, ignore_errors=True)
        return logs

    def _imports_changed(self, planned: Planned) -> bool:
        """True if a user's module has changed since the cell, or the one it replays, last ran."""
        source = self._cells.get(planned.cell.replays or "")
        if source and self._imports_changed(source):
            return True
        try:
            digests = json.loads(self._imports(planned).read_bytes())
            return any(file_digest(file) != digest for file, digest in digests.items())
        except (OSError, ValueError, AttributeError):
            return bool(planned.runs)

    def _logs(self, planned: Planned) -> Path:
        return self.folder / "logs" / _slug(planned.name)

    def _imports(self, planned: Planned) -> Path:
        return self.folder / "imports" / f"{_slug(planned.name)}.json"

    def _file(self, planned: Planned) -> Path:
        fingerprint = self._fingerprints[planned.name]
        return self.folder / "cells" / f"{_slug(planned.name)}@{fingerprint}.json"


def note_imports(logs: Path, digests: dict[str, str]) -> None:
    """In a worker: leave the digests of the user's modules beside the cell's logs, for `save`."""
    with suppress(OSError):  # Without them, the cell runs again.
        logs.mkdir(parents=True, exist_ok=True)
        (logs / _IMPORTS).write_text(json.dumps(digests))


def _file_contents(planned: Planned) -> list[bytes]:
    """Return the contents of the files that a cell names."""
    cell = planned.cell
    names = [cell.location, cell.known, cell.accelerate]
    names += [str(point.get("deepspeed_config", "")) for point in (cell.settings, *cell.points)]
    names += map(str, files_named(cell.command, Path(cell.directory)))
    return [Path(name).read_bytes() for name in names if name and Path(name).is_file()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def _slug(name: str) -> str:
    """Return a safe file name, which differs for different cell names."""
    plain = re.sub(r"[^\w.=,-]+", "-", name).strip(".-")[:80]
    return plain if plain == name else f"{plain}-{_digest(name)[:6]}"
