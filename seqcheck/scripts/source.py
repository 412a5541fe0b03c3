"""Reads the top-level definitions of one of our modules, without importing it."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

PACKAGE, ROOT = "seqcheck", Path(__file__).parents[2]
_FUNCTIONS = (ast.FunctionDef, ast.Lambda)
_SCOPES = (*_FUNCTIONS, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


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
    text: bytes
    imports: dict[str, Import]
    """The imports that were taken out of it."""


def path_of(module: str) -> Path | None:
    stem = ROOT.joinpath(*module.split("."))
    return next((p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.exists()), None)


@cache
def top_level(module: str) -> dict[str, Import | Definition]:
    """What each of a module's names is bound to."""
    path = path_of(module)
    lines = path.read_bytes().splitlines(keepends=True) if path else []
    bound: dict[str, Import | Definition] = {}
    for node in ast.parse(b"".join(lines)).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            bound |= _imports(node)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definition = _stripped(module, b"".join(lines[first - 1 : node.end_lineno]))
            bound |= dict.fromkeys(_bound_in(node), definition)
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
            start, end = span(text, node.returns)
            edits.append((text.rindex(b" ->", 0, start), end, ""))
        elif isinstance(node, ast.arg) and node.annotation:
            start, end = span(text, node)
            has_default = text.startswith(b" = ", end)
            edits.append(
                (start, end + 3, f"{node.arg}=") if has_default else (start, end, node.arg)
            )
        elif isinstance(node, ast.AnnAssign) and node in fields:
            # A field of a dataclass or a named tuple must have some annotation.
            edits.append((*span(text, node.annotation), "object"))
        elif isinstance(node, ast.AnnAssign) and node.value:
            edits.append((span(text, node.target)[1], span(text, node.annotation)[1], ""))
        elif isinstance(node, ast.AnnAssign):
            edits.append((*_lines(text, node), ""))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith(PACKAGE):
            imports |= _imports(node)
            edits.append((*_lines(text, node), ""))
    text = re.sub(rb"  # (type: ignore|noqa).*", b"", edited(text, edits))
    return Definition(module, re.sub(rb"def \w+\(\n[^#]*?\n *\):", _one_line, text), imports)


def _one_line(signature: re.Match[bytes]) -> bytes:
    """Without its annotations, a signature of several lines may fit on one."""
    line = b" ".join(signature[0].split()).replace(b"( ", b"(", 1)[:-3].rstrip(b",") + b"):"
    return line if len(line) <= 96 else signature[0]


def span(text: bytes, node: ast.expr | ast.stmt | ast.arg) -> tuple[int, int]:
    lines = text.splitlines(keepends=True)
    start, end = (sum(map(len, lines[: (n or 1) - 1])) for n in (node.lineno, node.end_lineno))
    return start + node.col_offset, end + (node.end_col_offset or 0)


def _lines(text: bytes, node: ast.stmt) -> tuple[int, int]:
    start, end = span(text, node)
    return start - node.col_offset, text.index(b"\n", end) + 1


def edited(text: bytes, edits: list[tuple[int, int, str]]) -> bytes:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new.encode() + text[end:]
    return text


def _bound_in(node: ast.AST) -> Iterator[str]:
    """The names that a node binds in the scope that it stands in."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.Import | ast.ImportFrom):
        yield from _imports(node)
    elif isinstance(node, ast.arg):
        yield node.arg
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, _SCOPES):
        for child in ast.iter_child_nodes(node):
            yield from _bound_in(child)


def global_uses(
    node: ast.AST, local: frozenset[str] = frozenset()
) -> Iterator[tuple[ast.Name, ast.expr, frozenset[str]]]:
    """Each use of a global name: the name, `name.attribute` if that follows it, and the local
    names at that place."""
    name = node.value if isinstance(node, ast.Attribute) else node
    if isinstance(name, ast.Name) and isinstance(node, ast.expr):
        if name.id not in local:
            yield name, node, local
        return
    children = list(ast.iter_child_nodes(node))
    inner = local.union(*map(_bound_in, children)) if isinstance(node, _SCOPES) else local
    for child in children:
        # Default values are worked out where the function is defined.
        yield from global_uses(child, local if isinstance(child, ast.arguments) else inner)
