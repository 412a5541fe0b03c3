"""Reads which releases a target's source compares a package's version with. Nothing is run."""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name

from seqcheck.environments.pins import ML_LIBRARIES, SHARED, imports_in, parsed

MOST_FILES = 2_000
_RELEASE = re.compile(r"(?:^|[=<>~\s])v?(\d+(?:\.\d+)+)")
_ASKS_FOR_A_VERSION = re.compile(r"version|available|at_?least|require|installed", re.I)


@dataclass(frozen=True, order=True)
class VersionCheck:
    package: str
    release: str
    changes_after: bool
    """The answer may also change after this release, as with `>` or `==`, and not only at it."""


def version_checks(files: Iterable[Path], packages: Iterable[str] = ()) -> list[VersionCheck]:
    """Return the files' checks of a trainer library, `packages`, or any `name.__version__`."""
    nodes = [node for file in files for node in ast.walk(parsed(file))]
    meanings = _meanings(nodes)
    known = {name.replace("-", "_"): str(canonicalize_name(name)) for name in packages}
    known |= {name: name for name in _versioned_imports(nodes)} | ML_LIBRARIES
    found = set()
    for node in nodes:
        is_call = isinstance(node, ast.Call) and _ASKS_FOR_A_VERSION.search(ast.unparse(node.func))
        if not (is_call or isinstance(node, ast.Compare)):
            continue
        texts = list(_texts(node, meanings, set()))
        words = f"_{re.sub(r'[^a-z0-9]+', '_', ' '.join(texts).lower())}_"
        named = {package for name, package in known.items() if f"_{name.lower()}_" in words}
        if len(named) == 1 and _ASKS_FOR_A_VERSION.search(words) and named.isdisjoint(SHARED):
            after = _changes_after(node, texts, meanings)
            releases = [release for text in texts for release in _RELEASE.findall(text)]
            found |= {VersionCheck(name, release, after) for name in named for release in releases}
    return sorted(found)


def own_files(location: str) -> list[Path]:
    """Return a target's file, and the files beside it or in its package that it imports."""
    if Path(location).is_file():
        first = Path(location).resolve()
        package = [p for p in first.parents if (p / "__init__.py").is_file()]
        roots = [first.parent, *(p.parent for p in package)]
        prefix = ""
        queue = [first]
    else:
        roots = [Path(p) for p in ("", *sys.path)]
        prefix = location.partition(".")[0]
        queue = _module_files(location, roots)
    for file in queue:
        if len(queue) >= MOST_FILES:
            break
        for level, name in imports_in(file):
            if level or not prefix or name.partition(".")[0] == prefix:
                places = list(file.parents)[level - 1 : level] if level else roots
                queue += [f for f in _module_files(name, places) if f not in queue]
    return queue


def _module_files(name: str, roots: list[Path]) -> list[Path]:
    """Return the files that importing this dotted name runs."""
    parts = name.split(".")
    stems = [root.joinpath(*parts[: n + 1]) for root in roots for n in range(len(parts))]
    files = (file for stem in stems for file in (stem / "__init__.py", Path(f"{stem}.py")))
    return list(dict.fromkeys(file.resolve() for file in files if file.is_file()))


def _versioned_imports(nodes: list[ast.AST]) -> set[str]:
    imported = {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    asked = (n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr == "__version__")
    return imported & {value.id for value in asked if isinstance(value, ast.Name)}


def _meanings(nodes: list[ast.AST]) -> dict[str, list[ast.AST]]:
    """Map each name to what it may stand for: what it is assigned, is imported as, or returns."""
    meanings: dict[str, list[ast.AST]] = defaultdict(list)
    for node in nodes:
        match node:
            case ast.Assign([ast.Name(name) | ast.Attribute(attr=name)], value):
                meanings[name].append(value)
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                meanings[name].append(value)
            case ast.FunctionDef(name, body=[*_, ast.Return(ast.expr() as value)]):
                meanings[name].append(value)
            case ast.Import(names) | ast.ImportFrom(names=names):
                module = getattr(node, "module", None) or ""
                for alias in names:
                    if not module or "version" in alias.name.lower().split("__"):
                        origin = ast.Constant(f"{module}.{alias.name}")
                        meanings[alias.asname or alias.name].append(origin)
    return meanings


def _texts(node: ast.AST, meanings: dict[str, list[ast.AST]], seen: set[str]) -> Iterator[str]:
    """Yield the names and strings in an expression and behind its names. `(1, 12)` gives `1.12`."""
    for part in ast.walk(node):
        match part:
            case ast.Constant(str(text)):
                yield text
            case ast.Tuple([ast.Constant(int()), *_] as items):
                numbers = [str(i.value) for i in items if isinstance(i, ast.Constant)]
                yield ".".join(numbers)
            case ast.Name(name) | ast.Attribute(attr=name) if name not in seen:
                seen.add(name)
                yield name
                # A name with several meanings is a local one, such as `v`, of unrelated functions.
                behind = {ast.dump(meaning): meaning for meaning in meanings.get(name, ())}
                if len(behind) == 1:
                    yield from _texts(meanings[name][-1], meanings, seen)


def _changes_after(node: ast.AST, texts: list[str], meanings: dict[str, list[ast.AST]]) -> bool:
    if any(re.search(r">(?!=)|[<=!]=", text) for text in texts):
        return True
    if not isinstance(node, ast.Compare):
        return False
    release_first = any(map(_RELEASE.search, _texts(node.left, meanings, set())))
    at_release = (ast.LtE, ast.Gt) if release_first else (ast.GtE, ast.Lt, ast.In)
    return not all(isinstance(op, at_release) for op in node.ops)
