"""Decides which of a matrix's cells will run here, and why the rest are skipped."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from seqcheck.command import runner
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck
from seqcheck.core.layout import Layout, check_ranks
from seqcheck.core.result import Result, group_by
from seqcheck.environments.pins import Pins, versions_of
from seqcheck.matrix import version_gates
from seqcheck.matrix.definition import Cell, Expected
from seqcheck.processes.hardware import Hardware
from seqcheck.search.session import GivenTarget
from seqcheck.targets import catalogue
from seqcheck.targets.driver import versions

Point = dict[str, Value]
"""One combination of the settings in a cell's `each`."""


@dataclass(frozen=True)
class Planned:
    """What will run of one cell."""

    cell: Cell
    """The cell with one release of each package, and the findings that are expected on those."""
    runs: Sequence[tuple[Layout | None, Sequence[Point]]] = ()
    """Each layout with its settings. None stands for the target's default layouts."""
    skips: Sequence[Result] = ()
    """A skipped result for each layout and setting that does not run."""
    error: str | None = None
    """Why the cell's releases could not be resolved."""

    @property
    def name(self) -> str:
        return self.cell.name

    @property
    def defined_name(self) -> str:
        """The name in the matrix file, without the releases that `versions` appends."""
        return self.name.rpartition("[")[0] if self.cell.versions and not self.error else self.name

    @cached_property
    def layouts(self) -> list[Layout]:
        """The layouts that run, as far as they are known before the target is imported."""
        built_in = self.cell.built_in
        default = built_in.layouts if built_in else ()
        return [each for layout, _ in self.runs for each in ([layout] if layout else default)]

    @cached_property
    def launch_key(self) -> object:
        """A key that is equal for cells that can share a launch."""
        cell = self.cell
        spawned = cell.launcher not in (None, "fork")
        sizes = spawned and {layout.world_size for layout in self.layouts}
        return sizes, cell.launcher == "accelerate" and (cell.accelerate, cell.pins)

    def libraries(self) -> list[tuple[str, ...]]:
        """Return each set of libraries that the cell needs an environment for."""
        if self.cell.command:
            return [runner.libraries(self.cell.command, self.cell.directory)]
        given = GivenTarget(self.cell.target)
        settings = self.cell.settings
        points = {repr(point): point for _, points in self.runs for point in points}
        return sorted(
            {
                given.libraries(layout, settings | point)
                for layout in self.layouts or [Layout()]
                for point in ({}, *points.values())
            }
        )


def plan(cells: Sequence[Cell], hardware: Hardware, *patterns: str) -> list[Planned]:
    """Plan the cells whose names contain or match a pattern, and the cells that those replay."""

    def matches(name: str) -> bool:
        return not patterns or any(p in name or fnmatchcase(name, p) for p in patterns)

    # Resolving releases may ask the index, so do that only if a pattern could name a release.
    by_release = re.search(r"[\[=0-9]", "".join(patterns))
    chosen: list[Planned] = []
    sources: set[str | None] = set()
    for cell in reversed(cells):
        wanted = cell.name in sources or matches(cell.name)
        if wanted or (cell.versions and by_release):
            found = [p for p in _for_each_release(cell, hardware) if wanted or matches(p.name)]
            chosen[:0] = found
            sources.update(planned.cell.replays for planned in found)
    if not chosen:
        names = ", ".join(cell.name for cell in cells)
        raise CannotCheck(
            f"No cell matches {' or '.join(map(repr, patterns))}. The cells are: {names}."
        )
    by_name: dict[str, Planned] = {}
    for planned in chosen:
        source = by_name.get(planned.cell.replays or "")
        if source and not (source.runs or source.error):
            planned = _skipped(planned.cell, f"It replays {source.name}, which is skipped.")
        if planned.name in by_name:
            raise CannotCheck(f"Two cells are named {planned.name!r}. Rename one.")
        by_name[planned.name] = planned
    return list(by_name.values())


def _for_each_release(cell: Cell, hardware: Hardware) -> Iterator[Planned]:
    """Plan the cell once for each combination of its `versions`."""
    for layout in cell.layouts:
        try:
            check_ranks(layout, hardware.nodes_for(layout.world_size, cell.launcher))
        except CannotCheck as error:
            raise CannotCheck(f"In cell {cell.name!r}: {error}") from None
    libraries = set[str]().union(*Planned(cell, _all_runs(cell)).libraries())
    try:
        for chosen, pins in version_gates.releases(cell, libraries):
            label = ",".join(f"{package}={version}" for package, version in chosen.items())
            finds = tuple(expected for expected in cell.finds if _expected_on(expected, pins))
            one = replace(
                cell,
                name=f"{cell.name}[{label}]" if label else cell.name,
                pins=pins,
                finds=finds,
                passes=tuple(r for r in cell.passes if r not in {e.rule for e in finds if e.on}),
            )
            reason = _missing_library(one) or version_gates.conflict(cell, pins)
            yield _skipped(one, reason) if reason else _runnable(one, chosen, hardware)
    except CannotCheck as error:
        yield Planned(cell, error=str(error))


def _all_runs(cell: Cell) -> list[tuple[Layout | None, Sequence[Point]]]:
    layouts: Sequence[Layout | None] = cell.layouts or [None]
    return [(layout, cell.points) for layout in layouts]


def _expected_on(expected: Expected, pins: Pins) -> bool:
    if expected.on is None:
        return True
    on = Requirement(expected.on)
    known = versions(on.name) | versions_of(pins)
    return on.name in known and on.specifier.contains(known[on.name], prereleases=True)


def _missing_library(cell: Cell) -> str | None:
    """Return the reason to skip a cell whose built-in target needs what is not installed."""
    target = cell.built_in
    if target is None or cell.pins or cell.settings.keys() & target.code_settings:
        return None
    layout = (cell.layouts or target.layouts)[0]
    missing = catalogue.missing_libraries(target, layout, cell.settings)
    return f"It needs {', '.join(missing)}, which is not installed." if missing else None


def _skipped(cell: Cell, reason: str) -> Planned:
    return Planned(cell, skips=[cell.result("skipped", reason, settings=cell.settings)])


def _runnable(cell: Cell, chosen: dict[str, str], hardware: Hardware) -> Planned:
    """Plan the cell's runs, and skip those that it excludes or that need too many GPUs."""
    runs = []
    skips = []
    for layout, points in _all_runs(cell):
        kept = []
        shown = layout or Layout()
        for point in points:
            reason = _exclusion_reason(cell, vars(shown) | point, chosen)
            if reason := reason or hardware.gpu_shortage(shown.world_size, cell.launcher):
                settings = cell.settings | point
                skips.append(cell.result("skipped", reason, shown, settings=settings))
            else:
                kept.append(point)
        if kept:
            runs.append((layout, kept))
    return Planned(cell, runs, skips)


def _exclusion_reason(cell: Cell, values: Point, chosen: dict[str, str]) -> str | None:
    """Return the reason of the first exclusion that matches these values and releases."""

    def matches(name: str, wanted: Value) -> bool:
        if name in chosen:
            with suppress(InvalidSpecifier):
                text = str(wanted)
                return chosen[name] in SpecifierSet(f"=={text}" if text[:1].isdigit() else text)
            raise CannotCheck(f"Cannot exclude {name}={wanted!r}. Give a release, or a range.")
        return name == "reason" or (name in values and values[name] == wanted)

    for exclusion in cell.exclude:
        if all(matches(name, wanted) for name, wanted in exclusion.items()):
            return str(exclusion.get("reason", "The matrix excludes it."))
    return None


def shard(cells: Sequence[Planned], text: str) -> list[Planned]:
    """Return the cells of shard `I/N`.

    A cell stays with its replays, and if possible with the cells that can share its launch.
    """
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
    index, count = map(int, parts.groups()) if parts else (0, 0)
    if not 1 <= index <= count:
        raise CannotCheck(f"Bad shard {text!r}. Write it as I/N, from 1/N to N/N.")
    roots: dict[str, str] = {}
    for planned in cells:
        roots[planned.name] = roots.get(planned.cell.replays or "", planned.name)
    # The split must depend on the file alone, since each CI job plans on a different machine.
    originals = [planned.cell for planned in cells if roots[planned.name] == planned.name]
    launches = group_by(originals, lambda cell: (cell.pins, cell.launcher))
    order = [cell.name for group in launches.values() for cell in group]
    mine = {name for place, name in enumerate(order) if place * count // len(order) == index - 1}
    if not mine:
        raise CannotCheck(f"Shard {text} is empty: the matrix splits into at most {len(order)}.")
    return [planned for planned in cells if roots[planned.name] in mine]
