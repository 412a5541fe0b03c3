"""Pastes functions into a script, with all the functions, classes and constants that they use.

It works on source, since a recipe's module may import a library that this process lacks.
"""

import sys
from collections.abc import Iterable
from typing import NamedTuple

from seqcheck.core.errors import Unsupported
from seqcheck.scripts.source import Definition, Import, top_level


class Name(NamedTuple):
    module: str
    name: str


class Paster:
    """A script has one namespace, so no two things that it holds may have one name."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._meanings: dict[str, object] = dict.fromkeys(reserved)
        self._pasted: set[Definition] = set()
        self.standard_imports: set[str] = set()

    def paste(self, *functions: Name) -> list[str]:
        """The blocks of source that these need and no earlier call gave: imports of libraries,
        then each definition after those that it uses."""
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
