"""Pastes functions into a script, with all the functions, classes and constants that they use.

It only reads source, since a recipe's module may import a library that this process lacks.
"""

import ast
import re
import symtable
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from seqcheck.core.errors import Unsupported

PACKAGE = "seqcheck"
ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Import:
    module: str
    name: str | None
    """None where the module itself is imported."""
    statement: str

    @property
    def is_ours(self) -> bool:
        return self.module.partition(".")[0] == PACKAGE


@dataclass(frozen=True, eq=False)
class Definition:
    """A top-level statement, without its annotations and its imports of our own modules."""

    module: str
    text: str
    imports: dict[str, Import]
    """The imports that were taken out of it."""

    def uses(self) -> "dict[str, Import | Definition]":
        """Map each global name that the statement uses, but for builtins, to its binding."""
        bound = top_level(self.module) | self.imports
        tables = [_symbols(self.text)]
        for table in tables:
            tables += table.get_children()
        symbols = (symbol for table in tables for symbol in table.get_symbols())
        names = [s.get_name() for s in symbols if s.is_global() and s.is_referenced()]
        return {name: bound[name] for name in names if name in bound}


def _symbols(text: str) -> symtable.SymbolTable:
    return symtable.symtable(text, "<pasted>", "exec")


@cache
def top_level(module: str) -> dict[str, Import | Definition]:
    """Map each top-level name of one of our modules to its binding, without importing it."""
    path = ROOT.joinpath(*module.split(".")).with_suffix(".py")
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    bound: dict[str, Import | Definition] = {}
    for node in ast.parse(b"".join(lines)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            bound |= _imports(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definition = _stripped(module, b"".join(lines[first - 1 : node.end_lineno]))
            symbols = _symbols(definition.text).get_symbols()
            bound |= {s.get_name(): definition for s in symbols if s.is_assigned()}
    return bound


def _imports(node: ast.Import | ast.ImportFrom) -> dict[str, Import]:
    module = getattr(node, "module", None)
    found = {}
    for alias in node.names:
        statement = f"import {ast.unparse(alias)}"
        found[alias.asname or alias.name.partition(".")[0]] = (
            Import(module, alias.name, f"from {module} {statement}")
            if module
            else Import(alias.name, None, statement)
        )
    return found


def _stripped(module: str, text: bytes) -> Definition:
    tree = ast.parse(text)
    imports: dict[str, Import] = {}
    edits: list[tuple[int, int, str]] = []
    fields = {s for node in ast.walk(tree) if isinstance(node, ast.ClassDef) for s in node.body}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.returns:
            start, end = _span(text, node.returns)
            edits.append((text.rindex(b" ->", 0, start), end, ""))
        elif isinstance(node, ast.arg) and node.annotation:
            start, end = _span(text, node)
            has_default = text.startswith(b" = ", end)
            edits.append(
                (start, end + 3, f"{node.arg}=") if has_default else (start, end, node.arg)
            )
        elif isinstance(node, ast.AnnAssign) and node in fields:
            # A field of a dataclass or a named tuple must have some annotation.
            edits.append((*_span(text, node.annotation), "object"))
        elif isinstance(node, ast.AnnAssign) and node.value:
            edits.append((_span(text, node.target)[1], _span(text, node.annotation)[1], ""))
        elif isinstance(node, ast.AnnAssign):
            edits.append((*_lines(text, node), ""))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(PACKAGE):
            imports |= _imports(node)
            edits.append((*_lines(text, node), ""))
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new.encode() + text[end:]
    text = re.sub(rb"  # (type: ignore|noqa).*", b"", text)
    text = re.sub(rb"def \w+\(\n[^#]*?\n *\):", _one_line, text)
    return Definition(module, text.decode(), imports)


def _one_line(signature: re.Match[bytes]) -> bytes:
    """Put a signature on one line, if it fits there now that it has no annotations."""
    line = b" ".join(signature[0].split()).replace(b"( ", b"(", 1)[:-3].rstrip(b",") + b"):"
    return line if len(line) <= 96 else signature[0]


def _span(text: bytes, node: ast.expr | ast.stmt | ast.arg) -> tuple[int, int]:
    lines = text.splitlines(keepends=True)
    start, end = (sum(map(len, lines[: (n or 1) - 1])) for n in (node.lineno, node.end_lineno))
    return start + node.col_offset, end + (node.end_col_offset or 0)


def _lines(text: bytes, node: ast.stmt) -> tuple[int, int]:
    start, end = _span(text, node)
    return start - node.col_offset, text.index(b"\n", end) + 1


class Name(NamedTuple):
    module: str
    name: str


class Paster:
    """Collects a script's source. It refuses to give one name two meanings in the script."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._meanings: dict[str, object] = dict.fromkeys(reserved)
        self._pasted: set[Definition] = set()
        self.standard_imports: set[str] = set()

    def paste(self, *functions: Name) -> list[str]:
        """Return the blocks of source that these functions need, and that no earlier call gave.

        Imports of libraries come first, then each definition after those that it uses.
        """
        imports: set[str] = set()
        blocks: list[str] = []

        def visit(name: str, bound: Import | Definition) -> None:
            if isinstance(bound, Import) and bound.is_ours:
                if name != bound.name or name not in top_level(bound.module):
                    raise Unsupported(f"Only a plain name can be pasted: {bound.statement}.")
                return visit(name, top_level(bound.module)[name])
            if self._meanings.setdefault(name, bound) != bound:
                raise Unsupported(f"{name} would mean two things in the script.")
            if isinstance(bound, Import):
                standard = bound.module.partition(".")[0] in sys.stdlib_module_names
                (self.standard_imports if standard else imports).add(bound.statement)
            elif bound not in self._pasted:
                self._pasted.add(bound)
                for used, meaning in bound.uses().items():
                    visit(used, meaning)
                blocks.append(bound.text)
            return None

        for module, name in functions:
            visit(name, top_level(module)[name])
        return [import_block(imports), *blocks]


def import_block(statements: Iterable[str]) -> str:
    return "\n".join(sorted(statements, key=lambda line: (line.startswith("from"), line)))
