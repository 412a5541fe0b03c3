"""Pastes functions into a script, with all the functions, classes and constants that they use.

It works on source, since a recipe's module may import a library that this process lacks.
"""

import ast
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from seqcheck.core.errors import Unsupported
from seqcheck.scripts.source import (
    Definition,
    Import,
    edited,
    global_uses,
    path_of,
    span,
    top_level,
)


class Name(NamedTuple):
    module: str
    name: str


class Paster:
    """Is given all of a script's functions at once, to choose names that do not clash."""

    def __init__(self, functions: Iterable[Name], reserved: Iterable[str] = ()) -> None:
        self._uses: dict[Definition, list[tuple[int, int, Name]]] = {}
        self._imports: dict[Definition, set[str]] = defaultdict(set)
        self._imported: dict[str, str] = {}
        self._hidden_by: dict[Name, set[str]] = defaultdict(set)
        """For each pasted name, the local names at the places where it is used."""
        self._pasted: set[Definition | str] = set()
        for function in functions:
            self._collect(function)
        taken = {*reserved, *self._imported}
        self.names: dict[Name, str] = {}
        for pasted, local in self._hidden_by.items():
            # `model = tiny.model()` cannot become `model = model()`, so it gets `tiny_model`.
            prefixed = f"{pasted.module.rpartition('.')[2]}_{pasted.name.lstrip('_')}"
            free = [name for name in (pasted.name, prefixed) if name not in taken | local]
            if not free:
                raise Unsupported(f"{'.'.join(pasted)} clashes with another name in the script.")
            self.names[pasted] = free[0]
            taken.add(free[0])

    @property
    def standard_imports(self) -> str:
        return _sorted(s for used in self._imports.values() for s in used if _is_standard(s))

    def paste(self, *functions: Name) -> list[str]:
        """The blocks of source that these need and no earlier call gave: imports of libraries,
        then each definition after those that it uses."""
        definitions: list[Definition] = []

        def visit(name: Name) -> None:
            if (definition := _definition(name)) not in self._pasted:
                self._pasted.add(definition)
                for *_, used in self._uses[definition]:
                    visit(used)
                definitions.append(definition)

        for function in functions:
            visit(function)
        imports = {s for d in definitions for s in self._imports[d] if not _is_standard(s)}
        new = _sorted(statement for statement in imports if statement not in self._pasted)
        self._pasted |= imports
        return [new, *map(self._renamed, definitions)]

    def _collect(self, name: Name, local: frozenset[str] = frozenset()) -> None:
        self._hidden_by[name] |= local
        definition = _definition(name)
        if definition in self._uses:
            return
        uses, text = self._uses.setdefault(definition, []), definition.text
        tree = ast.parse(text)
        if isinstance(head := tree.body[0], ast.FunctionDef | ast.ClassDef):
            start = text.index(f" {head.name}".encode(), span(text, head)[0]) + 1
            uses.append((start, start + len(head.name), name))
        for node, dotted, local in global_uses(tree):
            used = _resolve(definition.module, node.id, definition.imports)
            if isinstance(used, str) and isinstance(dotted, ast.Attribute):
                used, place = _resolve(used, dotted.attr), span(text, dotted)
            else:
                place = span(text, node)
            if isinstance(used, Name):
                uses.append((*place, used))
                self._collect(used, local)
            elif isinstance(used, Import):
                self._imports[definition].add(used.statement)
                origin = used.statement if used.name else node.id
                if self._imported.setdefault(node.id, origin) != origin:
                    raise Unsupported(f"The script would import two things as {node.id}.")
            elif used:
                raise Unsupported(f"{'.'.join(name)} uses all of {used}, which cannot be pasted.")

    def _renamed(self, definition: Definition) -> str:
        text = definition.text
        edits = [(start, end, self.names[used]) for start, end, used in self._uses[definition]]
        return edited(text, [e for e in edits if text[e[0] : e[1]] != e[2].encode()]).decode()


def _resolve(
    module: str, name: str, imports: dict[str, Import] | None = None
) -> Name | Import | str | None:
    """A definition of ours, a library's import, one of our modules, or None for a builtin."""
    bound = (imports or {}).get(name) or top_level(module).get(name)
    if isinstance(bound, Definition):
        return Name(module, name)
    if bound is None or not bound.is_ours:
        return bound
    if bound.name is None:
        return bound.module
    submodule = f"{bound.module}.{bound.name}"
    return submodule if path_of(submodule) else _resolve(bound.module, bound.name)


def _definition(name: Name) -> Definition:
    definition = top_level(name.module).get(name.name)
    if not isinstance(definition, Definition):
        raise Unsupported(f"{'.'.join(name)} is not defined at the top level of its module.")
    return definition


def _is_standard(statement: str) -> bool:
    return statement.split()[1].partition(".")[0] in sys.stdlib_module_names


def _sorted(statements: Iterable[str]) -> str:
    return "\n".join(sorted(set(statements), key=lambda s: (s.startswith("from"), s)))
