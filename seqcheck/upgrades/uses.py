"""Finds what one file imports from other packages, and how it calls those names."""

import ast
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

_GUARDING_ERRORS = {
    "import": {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"},
    "use": {"AttributeError", "TypeError", "Exception", "BaseException"},
}
"""The exceptions that a handler must catch to guard an import, or any other use."""
_PROBES = {"hasattr", "signature", "find_spec"}

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@dataclass(frozen=True)
class Arguments:
    positional: int
    keywords: tuple[str, ...]
    unpacks: bool
    """The call also unpacks `*args` or `**kwargs`, which may supply what seems to be missing."""


@dataclass(frozen=True)
class Use:
    """One import of a name, one reading of it, or one call to it."""

    path: str
    """The dotted name, from the top package down."""
    line: int
    imported: bool = False
    arguments: Arguments | None = None
    method: str | None = None
    """For `super().method(...)`: the method, where `path` is the base class."""
    guard: str | None = None
    """Why the code may be prepared for this to fail."""


def uses_in(tree: ast.Module) -> list[Use]:
    finder = _Finder()
    finder.scope(tree.body)
    return finder.uses


def bound_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Yield the names that these statements bind other than by importing."""
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, ast.Try):
            # A name that a handler assigns is a fallback, and still stands for the import.
            yield from bound_names((*node.body, *node.orelse, *node.finalbody))
        elif not isinstance(node, ast.Lambda):
            yield from bound_names(ast.iter_child_nodes(node))


class _Finder(ast.NodeVisitor):
    def __init__(self) -> None:
        self.uses: list[Use] = []
        self.names: ChainMap[str, str | None] = ChainMap()
        """Each imported name's path. None hides a name that is bound otherwise."""
        self.guards: dict[str, str] = {}
        """The guard that applies at the current node, for the keys `import` and `use`."""
        self.base: ast.expr | None = None
        """The base class that `super()` reaches at the current node."""
        self.deferred: list[tuple[Function, ast.expr | None]] = []
        """The functions of the current scope, each with its base class."""

    def scope(self, body: Sequence[ast.AST], *parameters: ast.AST) -> None:
        """Visit one scope. Its functions come last, since they run after all of its imports."""
        outer = self.deferred
        self.deferred = []
        self.names = self.names.new_child(dict.fromkeys(bound_names((*body, *parameters))))
        self._visit_all(body)
        base = self.base
        for function, its_base in self.deferred:
            self.base = its_base
            self.scope(_as_list(function.body), function.args)
        self.names = self.names.parents
        self.deferred = outer
        self.base = base

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            top = alias.name.partition(".")[0]
            self._import(
                alias.name, alias, alias.asname or top, alias.name if alias.asname else top
            )

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        for alias in node.names:
            if node.level:
                self.names[alias.asname or alias.name] = None
            else:
                path = f"{node.module}.{alias.name}".removesuffix(".*")
                self._import(path, alias, alias.asname or alias.name, path)

    def _import(self, path: str, alias: ast.alias, name: str, meaning: str) -> None:
        self.uses.append(Use(path, alias.lineno, imported=True, guard=self.guards.get("import")))
        if self.names.maps[0].get(name, meaning) is not None:
            self.names[name] = meaning

    def visit_FunctionDef(self, node: Function) -> None:
        self._visit_all([node.args, *getattr(node, "decorator_list", ())])
        self.deferred.append((node, self.base))

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef

    def visit_arg(self, node: ast.arg) -> None:
        """Skip annotations. They are often never evaluated, and their imports are judged anyway."""

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        # With several bases, what `super()` reaches depends on classes that are not read.
        outer = self.base
        self.base = node.bases[0] if len(node.bases) == 1 else None
        self.generic_visit(node)
        self.base = outer

    def visit_Try(self, node: ast.Try) -> None:
        caught = {
            name.id
            for handler in node.handlers
            if not isinstance(handler.body[-1], ast.Raise)
            for name in ast.walk(handler.type or ast.Name("BaseException"))
            if isinstance(name, ast.Name)
        }
        guarded = [kind for kind, errors in _GUARDING_ERRORS.items() if caught & errors]
        self._visit_all(node.body, guarded, "in a try block")
        self._visit_all(node.handlers, guarded, "a fallback")
        self._visit_all([*node.orelse, *node.finalbody])

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        self.visit(node.test)
        words = [
            word.id if isinstance(word, ast.Name) else word.attr
            for word in ast.walk(node.test)
            if isinstance(word, ast.Name | ast.Attribute)
        ]
        version_check = any(word in _PROBES or "version" in word.lower() for word in words)
        for branch in (node.body, node.orelse):
            typing = "TYPE_CHECKING" in words and branch is node.body
            why = "only for type checkers" if typing else "behind a version check"
            guarded = _GUARDING_ERRORS if version_check or typing else ()
            self._visit_all(_as_list(branch), guarded, why)

    visit_IfExp = visit_If

    def visit_Call(self, node: ast.Call) -> None:
        starred = sum(isinstance(argument, ast.Starred) for argument in node.args)
        keywords = tuple(keyword.arg for keyword in node.keywords if keyword.arg)
        unpacks = bool(starred) or len(keywords) < len(node.keywords)
        arguments = Arguments(len(node.args) - starred, keywords, unpacks)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super"), []), method) if self.base:
                self._use(self.base, node.lineno, arguments, method)
            case function if not self._use(function, node.lineno, arguments):
                self.visit(function)
        self._visit_all([*node.args, *node.keywords])

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if not (isinstance(node.ctx, ast.Load) and self._use(node, node.lineno)):
            self.visit(node.value)

    def _use(
        self,
        node: ast.expr,
        line: int,
        arguments: Arguments | None = None,
        method: str | None = None,
    ) -> bool:
        """Record a use, and return True, if the node is a dotted name that was imported."""
        attributes = ""
        while isinstance(node, ast.Attribute):
            attributes = f".{node.attr}{attributes}"
            node = node.value
        if not (isinstance(node, ast.Name) and (known := self.names.get(node.id))):
            return False
        path = known + attributes
        self.uses.append(Use(path, line, False, arguments, method, self.guards.get("use")))
        return True

    def _visit_all(
        self, nodes: Iterable[ast.AST], guarded: Iterable[str] = (), why: str = ""
    ) -> None:
        """Visit the nodes. The kinds of use in `guarded` get `why` as their guard."""
        outer = self.guards
        self.guards = outer | dict.fromkeys(guarded, why)
        for node in nodes:
            self.visit(node)
        self.guards = outer


def _as_list(body: list[ast.stmt] | ast.expr) -> Sequence[ast.AST]:
    """Return a body's nodes. That of a lambda or a conditional expression is a single one."""
    return body if isinstance(body, list) else [body]
