"""Reads a matrix file."""

import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar, Literal

from seqcheck import storage
from seqcheck.case import Layout, Value
from seqcheck.environments.pins import parse_pins
from seqcheck.errors import CannotCheck, unknown
from seqcheck.properties.rule import RULES
from seqcheck.result import Result
from seqcheck.targets import catalogue
from seqcheck.targets.user.loading import is_file

DEFAULT = Path(__file__).with_name("default.toml")


@dataclass(frozen=True, kw_only=True)
class Expected:
    """A finding that a cell must show."""

    __pydantic_config__: ClassVar = storage.STRICT

    rule: str
    when: list[str] | None = None
    """The names of the options in its trigger, all of them. Left out, any trigger will do."""
    says: str = ""
    """Text that its message contains."""

    def matches(self, result: Result) -> bool:
        trigger = self.when is None or set(self.when) == set(result.trigger)
        return (
            result.is_finding
            and result.rule == self.rule
            and trigger
            and self.says in result.message
        )


@dataclass(frozen=True, kw_only=True)
class Cell:
    __pydantic_config__: ClassVar = storage.STRICT

    name: str
    target: str | None = None
    replays: str | None = None
    """An earlier cell. The witnesses of its expected findings are run in place of a search."""
    kind: Literal["sft", "preference", "sharder", "get_batch"] | None = None
    settings: dict[str, Value] = field(default_factory=dict)
    layout: str | None = None
    pins: tuple[str, ...] = ()
    launcher: Literal["fork", "torchrun"] | None = None
    seed: int = 0
    max_examples: int | None = None
    known: str | None = None
    finds: tuple[Expected, ...] = ()
    passes: tuple[str, ...] = ()
    """Rules that must have applied, and held."""
    other_findings: Literal["fail", "allow"] = "fail"


@dataclass(frozen=True, kw_only=True)
class _File:
    __pydantic_config__: ClassVar = storage.STRICT

    schema: int = storage.SCHEMA
    cell: tuple[Cell, ...]


def load(path: Path) -> list[Cell]:
    """The cells, checked as far as they can be without running anything."""
    cells = storage.validate(_File, storage.read_toml(path, "matrix"), f"The matrix {path}").cell
    checked: dict[str, Cell] = {}
    for cell in cells:
        try:
            checked[cell.name] = _checked(cell, checked, path.parent)
        except CannotCheck as error:
            raise CannotCheck(f"In cell {cell.name!r} of {path}: {error}") from None
    if not checked:
        raise CannotCheck(f"The matrix {path} has no [[cell]].")
    return list(checked.values())


def _checked(cell: Cell, earlier: dict[str, Cell], folder: Path) -> Cell:
    if cell.name in earlier:
        raise CannotCheck("Another cell has that name.")
    if (cell.target is None) == (cell.replays is None):
        raise CannotCheck("Give it either a target, or an earlier cell that it replays.")
    if cell.max_examples is not None and cell.max_examples < 1:
        raise CannotCheck("max_examples must be at least 1.")
    for rule in (*cell.passes, *(expected.rule for expected in cell.finds)):
        if rule not in RULES:
            raise unknown("rule", rule, RULES)
    cell = replace(cell, pins=parse_pins(cell.pins), known=cell.known and str(folder / cell.known))
    if cell.replays is not None:
        if cell.replays not in earlier:
            raise unknown("earlier cell", cell.replays, earlier)
        source = earlier[cell.replays]
        if not source.finds or cell.layout or cell.settings or cell.kind:
            raise CannotCheck(
                "It takes its layout, kind and settings from a cell that has `finds`."
            )
        return replace(
            cell,
            target=source.target,
            layout=source.layout,
            launcher=cell.launcher or source.launcher,
        )
    assert cell.target is not None
    layout = Layout.parse(cell.layout) if cell.layout else Layout()
    if built_in := catalogue.built_in(cell.target):
        catalogue.check_layout(built_in, layout)
    elif is_file(cell.target.rpartition(":")[0]):
        return replace(cell, target=os.path.relpath(folder / cell.target))
    return cell
