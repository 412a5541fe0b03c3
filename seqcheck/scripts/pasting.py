"""Pastes functions into a script, with all the functions, classes and constants that they use.

It only reads source, since a recipe's module may import a library that this process lacks.
"""

import ast
import re
import symtable
import sys
from collections.abc import Iterable
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

from seqcheck.core.errors import Unsupported

ROOT = Path(__file__).parents[2]
_OWN_LOCAL_IMPORT = re.compile(r"(?m)^ +(from (?:seqcheck|\.)\S* import (?:\([^)]*\)|.*))\n")
_LINTER_COMMENT = re.compile(r"  # (type: ignore|noqa).*")


class Name(NamedTuple):
    module: str
    name: str


class Binding(NamedTuple):
    """The statement that binds a name: a definition, or an import of that name alone."""

    module: str
    """The module that holds the definition, or that the import names."""
    text: str
    imported: str | None = None
    """For an import, the name that it takes from the module, or else the module's own name."""


@cache
def top_level(module: str) -> dict[str, Binding]:
    """Map each top-level name of one of our modules to its binding, without importing it."""
    path = ROOT.joinpath(*module.split(".")).with_suffix(".py")
    return _bindings(module, path.read_text("utf-8")) if path.exists() else {}


def _bindings(module: str, source: str) -> dict[str, Binding]:
    lines = source.split("\n")
    package = module.rpartition(".")[0]
    bound = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            origin = None
            if isinstance(node, ast.ImportFrom):
                origin = resolve_name("." * node.level + str(node.module), package)
            for alias in node.names:
                text = (f"from {origin} import " if origin else "import ") + ast.unparse(alias)
                name = alias.asname or alias.name.partition(".")[0]
                bound[name] = Binding(origin or alias.name, text, alias.name)
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign | ast.AnnAssign):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            text = "\n".join(lines[first - 1 : node.end_lineno])
            for symbol in symtable.symtable(text, module, "exec").get_symbols():
                if symbol.is_assigned():
                    bound[symbol.get_name()] = Binding(module, text)
    return bound


def _used_globals(text: str) -> list[str]:
    tables = [symtable.symtable(text, "<pasted>", "exec")]
    for table in tables:
        tables += table.get_children()
    symbols = (symbol for table in tables for symbol in table.get_symbols())
    return [s.get_name() for s in symbols if s.is_global() and s.is_referenced()]


class Paster:
    """Collects a script's source. It refuses to give one name two meanings in the script."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._meanings = dict.fromkeys(reserved, "")
        self._pasted: set[Binding] = set()
        self.standard_imports: set[str] = set()

    def paste(self, *functions: Name) -> list[str]:
        """Return the blocks of source that these functions need, and that no earlier call gave.

        Imports of libraries come first, then each definition after those that it uses.
        """
        imports: set[str] = set()
        blocks = []

        def visit(name: str, bound: Binding) -> None:
            package = bound.module.partition(".")[0]
            if bound.imported and package == "seqcheck":
                if name != bound.imported or name not in top_level(bound.module):
                    raise Unsupported(f"Only a plain name can be pasted: {bound.text}.")
                visit(name, top_level(bound.module)[name])
            elif self._meanings.setdefault(name, bound.text) != bound.text:
                raise Unsupported(f"{name} would mean two things in the script.")
            elif bound.imported:
                is_standard = package in sys.stdlib_module_names
                (self.standard_imports if is_standard else imports).add(bound.text)
            elif bound not in self._pasted:
                self._pasted.add(bound)
                # What a function imports from seqcheck is pasted above it, and the import goes.
                local = "\n".join(_OWN_LOCAL_IMPORT.findall(bound.text))
                scope = top_level(bound.module) | _bindings(bound.module, local)
                text = _OWN_LOCAL_IMPORT.sub("", bound.text)
                for used in _used_globals(text):
                    if used in scope:
                        visit(used, scope[used])
                blocks.append(_LINTER_COMMENT.sub("", text))

        for module, name in functions:
            visit(name, top_level(module)[name])
        return [import_block(imports), *blocks]


def import_block(statements: Iterable[str]) -> str:
    return "\n".join(sorted(statements, key=lambda line: (line.startswith("from"), line)))
