"""Reads a matrix file."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

from seqcheck.command import variants
from seqcheck.command.settings import Settings
from seqcheck.core import accelerate_config, files, known_findings
from seqcheck.core.case import Value
from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.options import spell
from seqcheck.core.result import Result, Status, error_result
from seqcheck.environments.pins import ML_LIBRARIES, Pins, parse_pins, requirements
from seqcheck.sandbox.access import Access
from seqcheck.search.demands import known_rules
from seqcheck.search.searching import check_max_examples
from seqcheck.targets import catalogue
from seqcheck.targets.driver import BuiltIn
from seqcheck.targets.target import TargetKind
from seqcheck.targets.user.loading import is_file

T = TypeVar("T", bound=Value)

DEFAULT = Path(__file__).with_name("default.toml")
MOST_SEARCHES = 10_000
"""The limit for a whole matrix. A cell counts once for each layout, setting and release."""
MOST_EXCLUSIONS = 100
MOST_FILES = 1_000
DEEPEST_INCLUDE = 32
_RELEASES_IN_GATES = 7
_OF_A_COMMAND = ("directory", "gpus", "steps", "reruns", "vary", "allow_write", "allow_host")


@dataclass(frozen=True, kw_only=True)
class Expected:
    """A finding that a cell must show."""

    __pydantic_config__: ClassVar = files.STRICT

    rule: str
    when: dict[str, Value] | None = None
    """The finding's whole trigger, with `*` for any value. If left out, any trigger matches."""
    unless: tuple[str, ...] = ()
    """Options that its trigger does not name."""
    says: str = ""
    """Text that its message contains."""
    on: str | None = None
    """The releases that have it, such as `accelerate<1.10`. On others it is not expected."""

    def matches(self, result: Result) -> bool:
        trigger = result.trigger
        when = trigger if self.when is None else self.when
        return (
            result.is_finding
            and result.rule == self.rule
            and when.keys() == trigger.keys()
            and all(value in ("*", trigger[name]) for name, value in when.items())
            and trigger.keys().isdisjoint(self.unless)
            and self.says in result.message
        )


@dataclass(frozen=True, kw_only=True)
class Cell:
    """One `[[cell]]` of a matrix file. docs/matrix.md describes its keys."""

    __pydantic_config__: ClassVar = files.STRICT

    name: str
    target: str | None = None
    replays: str | None = None
    """An earlier cell. The witnesses of its expected findings are run in place of a search."""
    command: tuple[str, ...] = ()
    """In place of a target: a training command's words, as `seqcheck run` takes them."""
    directory: str = "."
    """Where the command runs."""
    gpus: int | None = None
    """The number of GPUs that the command needs. They are pretended, unless the device is cuda."""
    steps: int | None = None
    reruns: bool | None = None
    vary: dict[str, list[Value]] = field(default_factory=dict)
    allow_write: tuple[str, ...] = ()
    allow_host: tuple[str, ...] = ()
    kind: TargetKind | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    each: tuple[dict[str, list[Value]], ...] = ()
    """Tables of options and their values. Every combination within each table is checked."""
    layout: str | dict[str, int | list[int]] | None = None
    """One layout, or the sizes of each axis, of which every combination is checked."""
    accelerate: str | None = None
    """A config for `accelerate launch`, which also gives the layout and the engine."""
    pins: Pins = ()
    versions: dict[str, str | list[str]] | Literal["gates"] = field(default_factory=dict)
    """Packages and their releases. Each combination is a cell of its own. With `gates`, the
    packages are those whose versions the target compares, and they vary one at a time."""
    exclude: tuple[dict[str, Value], ...] = ()
    """Combinations of axes, options and releases to skip. Each may give a `reason`."""
    launcher: Literal["fork", "torchrun", "accelerate"] | None = None
    seed: int = 0
    max_examples: int | None = None
    known: str | None = None
    finds: tuple[Expected, ...] = ()
    passes: tuple[str, ...] = ()
    """Rules that must have applied, and passed."""
    refuses: str | None = None
    """Text of a refusal that the target must make."""
    other_findings: Literal["fail", "allow", "skip"] = "fail"
    require: tuple[str, ...] = ()
    """Rules that must have applied, however they went."""
    strict: bool = False
    """Warnings fail, unless they are known or expected."""

    @property
    def subject(self) -> str:
        """The name that the cell's results give to the code under test."""
        return variants.name_of(self.command) if self.command else self.target or ""

    @property
    def searches(self) -> int:
        """The number of combinations in the cell, counted without listing them."""
        axes = self.layout.values() if isinstance(self.layout, dict) else ()
        layouts = prod(len(sizes) for sizes in axes if isinstance(sizes, list))
        points = sum(prod(map(len, table.values())) for table in self.each)
        varied = self.versions.values() if isinstance(self.versions, dict) else ["gates"]
        words = ([given] if isinstance(given, str) else given for given in varied)
        releases = prod(len(w) + (_RELEASES_IN_GATES - 1 if "gates" in w else 0) for w in words)
        return max(layouts, 1) * max(points, 1) * max(releases, 1)

    @property
    def layouts(self) -> list[Layout]:
        if isinstance(self.layout, dict):
            axes = {axis: [n] if isinstance(n, int) else n for axis, n in self.layout.items()}
            return [Layout.parse(spell(sizes)) for sizes in combinations(axes)]
        return [Layout.parse(self.layout)] if self.layout else []

    @property
    def first_layout(self) -> Layout:
        return next(iter(self.layouts), Layout())

    @property
    def built_in(self) -> BuiltIn | None:
        return catalogue.built_ins().get(self.target or "")

    @property
    def location(self) -> str:
        """The file or module of a user's target. It is empty for any other cell."""
        return (self.target or "").rpartition(":")[0]

    @property
    def points(self) -> list[dict[str, Value]]:
        """The grid points of `each`: one dict of settings for each combination."""
        return [point for table in self.each for point in combinations(table)] or [{}]

    def expects(self, result: Result) -> bool:
        return any(expected.matches(result) for expected in self.finds)

    def result(
        self, status: Status, message: str, layout: Layout | None = None, **fields: Any
    ) -> Result:
        """Return a result about the cell itself: it was skipped, could not run, or fell short."""
        layout = layout or self.first_layout
        return error_result(
            self.subject, message, status=status, layout=layout, pins=self.pins, **fields
        )


def combinations(table: Mapping[str, Sequence[T]]) -> list[dict[str, T]]:
    """Return each way to choose one value for every name."""
    for name, values in table.items():
        if not values:
            raise CannotCheck(f"{name} has no values.")
    return [dict(zip(table, values, strict=True)) for values in product(*table.values())]


@dataclass(frozen=True, kw_only=True)
class _File:
    __pydantic_config__: ClassVar = files.STRICT

    schema: int = files.SCHEMA
    include: tuple[str, ...] = ()
    cell: tuple[Cell, ...] = ()


def load(path: Path) -> list[Cell]:
    """Return a matrix's cells, validated as far as they can be without running anything."""
    defined = _read(path, set(), depth=0)
    if not defined:
        raise CannotCheck(f"The matrix {path} has no [[cell]].")
    # A replay runs in the layouts of the cell that it replays, so it is no larger than that.
    if (searches := sum(cell.searches for cell, _ in defined)) > MOST_SEARCHES:
        largest, _ = max(defined, key=lambda pair: pair[0].searches)
        count = f"{searches:,}" if searches < 10**18 else "over 10^18"
        raise CannotCheck(
            f"The matrix {path} has {count} combinations of cell, layout, settings and releases, "
            f"and the limit is {MOST_SEARCHES:,}. Split it. Its largest cell is {largest.name!r}."
        )
    cells: dict[str, Cell] = {}
    read_known = cache(known_findings.load)
    for cell, file in defined:
        try:
            cell = _validated(cell, cells, file.parent)
            read_known(cell.known)
            cells[cell.name] = cell
        except CannotCheck as error:
            raise CannotCheck(f"In cell {cell.name!r} of {file}: {error}") from None
    return list(cells.values())


def _read(path: Path, seen: set[str], depth: int) -> list[tuple[Cell, Path]]:
    """Return each cell with its file. Those of included files come first."""
    if "\0" in str(path):
        raise CannotCheck(f"There is no file {path}.")
    if os.path.realpath(path) in seen:
        return []
    seen.add(os.path.realpath(path))
    if len(seen) > MOST_FILES or depth > DEEPEST_INCLUDE:
        raise CannotCheck(
            f"Cannot include {path}: the limit is {MOST_FILES:,} files in a matrix, "
            f"included {DEEPEST_INCLUDE} deep."
        )
    data = files.read_toml(path, "matrix")
    if isinstance(listed := data.get("cell"), list) and len(listed) > MOST_SEARCHES:
        raise CannotCheck(
            f"The matrix {path} has {len(listed):,} cells, and the limit is {MOST_SEARCHES:,}."
        )
    file = files.validate(_File, data, f"The matrix {path}")
    cells = []
    for name in file.include:
        cells += _read(path.parent / name, seen, depth + 1)
        if len(cells) > MOST_SEARCHES:
            break  # `load` refuses it.
    return cells + [(cell, path) for cell in file.cell]


def _validated(cell: Cell, earlier: dict[str, Cell], folder: Path) -> Cell:
    """Check a cell, and return it with its paths resolved and what it inherits filled in."""
    if not cell.name.strip():
        raise CannotCheck("Give it a name.")
    if cell.name in earlier:
        raise CannotCheck("Another cell has that name.")
    if sum((cell.target is not None, cell.replays is not None, bool(cell.command))) != 1:
        raise CannotCheck("Give it either a target, a command, or an earlier cell that it replays.")
    if not cell.command:
        _refuse_keys(cell, _OF_A_COMMAND, "only a cell with a `command` takes it")
    check_max_examples(cell.max_examples)
    known_rules([*cell.passes, *cell.require, *(expected.rule for expected in cell.finds)])
    for expected in cell.finds:
        if expected.on and not requirements([expected.on]):
            raise CannotCheck(f"Bad on={expected.on!r}. Write it as accelerate<1.10.")
    _check_exclusions(cell)
    cell = replace(cell, pins=parse_pins(cell.pins), known=cell.known and str(folder / cell.known))
    if cell.replays is not None:
        if cell.replays not in earlier:
            raise unknown("earlier cell", cell.replays, earlier)
        return _as_replay(cell, earlier[cell.replays])
    if cell.command:
        return _as_command(cell, folder)
    cell = _with_deepspeed_configs(cell, folder)
    if cell.accelerate or cell.launcher == "accelerate":
        cell = _with_accelerate_config(cell, folder)
    assert cell.target is not None
    layouts = cell.layouts  # This raises if the table of layouts is invalid.
    if built_in := catalogue.built_in(cell.target):
        for layout in layouts:
            catalogue.check_layout(built_in, layout)
    elif is_file(file := cell.location):
        if not (folder / file).is_file():
            raise CannotCheck(f"There is no file {folder / file}.")
        return replace(cell, target=os.path.relpath(folder / cell.target))
    return cell


def _refuse_keys(cell: Cell, keys: Sequence[str], why: str) -> None:
    """Raise if the cell gives any of these keys a value other than its default."""
    blank = Cell(name="")
    for key in keys:
        if getattr(cell, key) != getattr(blank, key):
            raise CannotCheck(f"Remove `{key}`: {why}.")


def _as_replay(cell: Cell, source: Cell) -> Cell:
    """Return a cell with what it takes from the earlier cell that it replays."""
    if source.versions:
        raise CannotCheck("A cell with `versions` is several cells, and it can replay only one.")
    if not source.finds:
        raise CannotCheck(f"It replays {source.name}, which expects no finding. Give that `finds`.")
    inherited = ("layout", "settings", "each", "kind", "accelerate")
    _refuse_keys(cell, inherited, f"a replay takes it from {source.name}")
    shared = ["target", "layout", "accelerate"]
    if source.command:  # The whole command is run again.
        shared = ["command", *_OF_A_COMMAND, "max_examples", "settings", "each", "seed"]
    values = {key: getattr(source, key) for key in shared}
    return replace(cell, launcher=cell.launcher or source.launcher, **values)


def _as_command(cell: Cell, folder: Path) -> Cell:
    """Check a cell that has a command, and return it with its paths resolved."""
    of_a_search = ("kind", "layout", "accelerate", "launcher", "refuses")
    _refuse_keys(cell, of_a_search, "a cell with a `command` does not take it")
    if not os.path.isdir(folder / cell.directory):
        raise CannotCheck(f"There is no folder {folder / cell.directory}.")
    for point in cell.points:
        Settings.of(cell.settings | point)
    Access.of(cell.allow_write, cell.allow_host)
    return replace(
        cell,
        directory=os.path.relpath(folder / cell.directory),
        known=cell.known and os.path.abspath(cell.known),
        allow_write=tuple(os.path.abspath(folder / Path(p).expanduser()) for p in cell.allow_write),
    )


def _check_exclusions(cell: Cell) -> None:
    if len(cell.exclude) > MOST_EXCLUSIONS:
        raise CannotCheck(
            f"It has {len(cell.exclude):,} exclusions. The limit is {MOST_EXCLUSIONS}."
        )
    layouts = cell.layouts or [Layout()]
    points = cell.points
    packages = cell.versions if isinstance(cell.versions, dict) else ML_LIBRARIES.values()
    names = {"reason", *vars(Layout()), *packages}.union(*points)
    for exclusion in cell.exclude:
        if strange := exclusion.keys() - names:
            raise unknown("axis to exclude by", strange.pop(), names)
        if not exclusion.keys() - {"reason"}:
            raise CannotCheck("An exclusion names no axis.")
        wanted = {k: v for k, v in exclusion.items() if k not in ("reason", *packages)}
        runs = (vars(layout) | point for layout in layouts for point in points)
        if not any(wanted.items() <= run.items() for run in runs):
            raise CannotCheck(f"The exclusion {wanted} matches none of its layouts and options.")


def _with_deepspeed_configs(cell: Cell, folder: Path) -> Cell:
    """Return the cell with its DeepSpeed configs' paths taken from the matrix file's folder."""

    def placed(name: str, value: Value) -> Value:
        is_path = name == "deepspeed_config" and value is not None
        return os.path.relpath(folder / str(value)) if is_path else value

    return replace(
        cell,
        settings={name: placed(name, value) for name, value in cell.settings.items()},
        each=tuple(
            {name: [placed(name, value) for value in values] for name, values in table.items()}
            for table in cell.each
        ),
    )


def _with_accelerate_config(cell: Cell, folder: Path) -> Cell:
    """Return the cell with the layout, launcher and settings that its Accelerate config gives."""
    if not cell.accelerate or cell.layout:
        raise CannotCheck(
            "Name an Accelerate config in `accelerate`, which takes the place of `layout`."
        )
    config = accelerate_config.read(folder / cell.accelerate)
    launcher = cell.launcher or "accelerate"
    on_cpu = config.entries.get("use_cpu") or config.entries["distributed_type"] == "MULTI_CPU"
    if launcher == "accelerate" and on_cpu and config.layout.world_size > 1:
        raise CannotCheck(
            f"With {config.path}, `accelerate launch` starts one process, and not "
            f'{config.layout.world_size}. To take only its layout, add launcher = "torchrun".'
        )
    trains = getattr(cell.built_in, "trains", True)
    settings = {name: v for name, v in config.settings.items() if trains or name == "engine"}
    return replace(
        cell,
        accelerate=str(config.path.absolute()),
        layout=str(config.layout),
        launcher=launcher,
        settings=settings | cell.settings,
    )
