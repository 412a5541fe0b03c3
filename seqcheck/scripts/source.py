"""Reads the top-level definitions of one of our modules, without importing it."""

import ast
import re
import symtable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PACKAGE, ROOT = "seqcheck", Path(__file__).parents[2]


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
        """Each global name that it uses, with what that is bound to. Builtins are left out."""
        bound, tables = top_level(self.module) | self.imports, [_symbols(self.text)]
        for table in tables:
            tables += table.get_children()
        symbols = (symbol for table in tables for symbol in table.get_symbols())
        names = [s.get_name() for s in symbols if s.is_global() and s.is_referenced()]
        return {name: bound[name] for name in names if name in bound}


def _symbols(text: str) -> symtable.SymbolTable:
    return symtable.symtable(text, "<pasted>", "exec")


@cache
def top_level(module: str) -> dict[str, Import | Definition]:
    """What each of a module's names is bound to."""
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
    module, found = getattr(node, "module", None), {}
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
    """Without its annotations, a signature of several lines may fit on one."""
    line = b" ".join(signature[0].split()).replace(b"( ", b"(", 1)[:-3].rstrip(b",") + b"):"
    return line if len(line) <= 96 else signature[0]


def _span(text: bytes, node: ast.expr | ast.stmt | ast.arg) -> tuple[int, int]:
    lines = text.splitlines(keepends=True)
    start, end = (sum(map(len, lines[: (n or 1) - 1])) for n in (node.lineno, node.end_lineno))
    return start + node.col_offset, end + (node.end_col_offset or 0)


def _lines(text: bytes, node: ast.stmt) -> tuple[int, int]:
    start, end = _span(text, node)
    return start - node.col_offset, text.index(b"\n", end) + 1
