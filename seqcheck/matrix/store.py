"""The folder of a matrix run: each finished cell, each rank's log, and the report so far."""

import hashlib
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
from seqcheck.matrix.definition import Cell
from seqcheck.matrix.plan import Planned
from seqcheck.targets.driver import versions
from seqcheck.targets.user.libraries import file_digest


class Store:
    """Keeps each cell's results under a fingerprint of its inputs, for `--resume`."""

    def __init__(self, folder: Path, cells: Sequence[Planned], device: str) -> None:
        self.folder = folder.absolute()
        self.report = folder / "report.json"
        files.check_writable(self.report)
        installed = repr((__version__, device, versions("torch", *ML_LIBRARIES.values())))
        self._fingerprints: dict[str, str] = {}
        for planned in cells:
            source = self._fingerprints.get(planned.cell.replays or "")
            inputs = (installed, source, planned, _file_contents(planned.cell))
            self._fingerprints[planned.name] = _digest(repr(inputs))

    def load(self, planned: Planned) -> list[Result] | None:
        """Return the cell's saved results, or None if its inputs changed or it had an error."""
        with suppress(CannotCheck, OSError, KeyError):
            inputs = files.read_json(self._file("inputs", planned), "list of inputs")
            digests = inputs[self._fingerprints[planned.name]]
            results = Report.load(self._file("cells", planned)).results
            unchanged = all(file_digest(file) == digest for file, digest in digests.items())
            if unchanged and all(r.status != "error" for r in results):
                return list(results)
        return None

    def save(self, planned: Planned, results: Sequence[Result], imports: dict[str, str]) -> None:
        """Store a cell's results, and the digest of each of the user's modules that it imported."""
        inputs = self._file("inputs", planned)
        # An interruption must not leave one run's inputs beside another's results.
        files.write_json(inputs, {})
        Report(seed=planned.cell.seed, results=tuple(results)).save(self._file("cells", planned))
        files.write_json(inputs, {self._fingerprints[planned.name]: imports})

    def fresh_logs(self, planned: Planned) -> Path:
        """Return the folder for the cell's logs, without those of an earlier run."""
        logs = self.folder / "logs" / slug(planned.name)
        shutil.rmtree(logs, ignore_errors=True)
        return logs

    def _file(self, kind: str, planned: Planned) -> Path:
        return self.folder / kind / f"{slug(planned.name)}.json"


def _file_contents(cell: Cell) -> list[bytes]:
    """Return the contents of the files that a cell names."""
    names = [cell.location, cell.known, cell.accelerate]
    names += [str(point.get("deepspeed_config", "")) for point in (cell.settings, *cell.points)]
    names += map(str, files_named(cell.command, Path(cell.directory)))
    return [Path(name).read_bytes() for name in names if name and Path(name).is_file()]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def slug(name: str) -> str:
    """Return a safe file name, which differs for different cell names."""
    plain = re.sub(r"[^\w.=,-]+", "-", name).strip(".-")[:80]
    return plain if plain == name else f"{plain}-{_digest(name)[:6]}"
