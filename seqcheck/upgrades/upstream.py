"""An upstream's names and signatures, as griffe reads them from its source.

Where the source does not decide a use, it gets no verdict: a false alarm costs more than a miss.
"""

import ast
import inspect
import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import griffe

from seqcheck.core.errors import CannotCheck
from seqcheck.upgrades.uses import Arguments, Use, bound_names

_KEEP_SIGNATURES = {
    "abc.abstractmethod", "classmethod", "contextlib.contextmanager", "dataclasses.dataclass",
    "functools.cache", "functools.lru_cache", "staticmethod", "torch.inference_mode",
    "torch.no_grad", "typing.final", "typing.override",
}  # fmt: skip
_PLAIN_BASES = {"abc.ABC", "object", "typing.Generic"}
_DYNAMIC_NAMES = ("sys.modules[__name__]", "globals()")
_UNRESOLVED = (griffe.AliasResolutionError, griffe.CyclicAliasError)


@dataclass(frozen=True)
class Judgement:
    """Whether a use binds. It does if there is no `problem`."""

    problem: str | None = None
    missing: str | None = None
    """The first part of the dotted name that does not exist."""
    sure: bool = True
    """False if the use may still work at run time."""


class Upstream:
    """The wanted packages of a checkout, an install or a package's folder. None is imported."""

    def __init__(self, root: Path, wanted: set[str]) -> None:
        if root.is_file() or (root / "__init__.py").is_file():
            wanted = wanted & {root.resolve().stem}
            root = root.resolve().parent
        elif (root / "src").is_dir() and not any((root / name).is_dir() for name in wanted):
            root /= "src"
        self._loader = griffe.GriffeLoader(search_paths=[root], allow_inspection=False)
        # griffe logs each compiled module that it may not import.
        logging.getLogger("griffe").setLevel(logging.CRITICAL)
        try:
            self.packages = {
                name: self._loader.load(name, try_relative_path=False)
                for name in sorted(wanted)
                if (root / f"{name}.py").is_file() or any((root / name).rglob("*.py"))
            }
        except (griffe.LoadingError, ImportError) as error:
            raise CannotCheck(
                f"The upstream cannot be read, perhaps as it needs a later Python. {error}"
            ) from None

    def judge(self, use: Use) -> Judgement | None:
        """Return the verdict on a use, or None if it is of other code or the source is unclear."""
        top, *parts = use.path.split(".")
        found = self.packages.get(top)
        walked = top
        for part in parts:
            if found is None or not (found.is_module or found.is_class):
                return None
            member = (found.all_members if found.is_class else found.members).get(part)
            walked += f".{part}"
            if member is None:
                problem = "It does not exist." if walked == use.path else f"There is no {walked}."
                if self._may_have(found, part):
                    if not _is_undeclared(found, part):
                        return None
                    if "import *" in found.source:
                        return Judgement(
                            f"{problem} It may be made at run time.", walked, sure=False
                        )
                return Judgement(problem, walked)
            found = self._resolve(member)
        if use.arguments is None:
            return Judgement() if top in self.packages else None
        return None if found is None else self._call(found, use, use.arguments)

    def _resolve(self, member: Any) -> Any:
        """Return what a name stands for, through imports and plain `a = b` assignments."""
        try:
            for _ in range(8):
                member = member.final_target if member.is_alias else member
                value = member.value if member.is_attribute and member.parent.is_module else None
                if not isinstance(value, griffe.ExprName | griffe.ExprAttribute):
                    return member
                member = self._loader.modules_collection.get_member(value.canonical_path)
        except (*_UNRESOLVED, KeyError):
            pass
        return None

    def _may_have(self, parent: Any, name: str) -> bool:
        """True if a module or class may have this name, although griffe saw none."""
        if name.startswith("__"):
            return True
        if parent.is_class:
            return not all(map(self._is_static, [parent, *parent.mro()]))
        if isinstance(parent.filepath, list):
            # Other packages add to a namespace, as megatron-energon does to megatron.
            return parent.parent is None or any(_on_disk(f, name) for f in parent.filepath)
        if parent.is_init_module and _on_disk(parent.filepath.parent, name):
            return True
        if any(word in parent.source for word in (*_DYNAMIC_NAMES, f"global {name}")):
            return True
        if any(key.endswith("/*") for key in parent.members):
            return True
        # griffe sees no name that is bound by unpacking, as in `__getattr__, __dir__ = ...`.
        bound = {*parent.members, *bound_names(ast.parse(parent.source).body)}
        return name in bound or "__getattr__" in bound

    def _is_static(self, class_: Any) -> bool:
        """True if all of a class's members are known: its bases are loaded, and none wraps it."""
        bases = [getattr(base, "left", base) for base in class_.bases]  # Generic[T] is Generic.
        external = [b for b in bases if getattr(b, "canonical_path", b) not in _PLAIN_BASES]
        return len(external) == len(class_.resolved_bases) and not _wrappers(class_)

    def _call(self, found: Any, use: Use, arguments: Arguments) -> Judgement | None:
        """Return the verdict on a call to a function, a class, or a base class's method."""
        takes_self = found.is_class or "classmethod" in found.labels
        wrappers = []
        if found.is_class:
            wrappers = _wrappers(found)
            name = use.method or "__init__"
            for class_ in (found, *found.mro()):
                if name in class_.members:
                    break
                if not self._is_static(class_):
                    return None
            else:
                return None
            # A dataclass takes its bases' fields too, and those of an external base are not known.
            generated = class_.members[name].lineno == 0
            if generated and not all(map(self._is_static, [class_, *class_.mro()])):
                return None
            found = self._resolve(class_.members[name])
        if found is None or not found.is_function:
            return None
        takes_self &= "staticmethod" not in found.labels
        problem = _bind_error(found, arguments, takes_self)
        if problem is None:
            return Judgement()
        wrappers += _wrappers(found)
        doubt = f" Its decorator {wrappers[0]} may allow for that." if wrappers else ""
        return Judgement(f"TypeError: {problem}.{doubt}", sure=not wrappers)


def _is_undeclared(parent: Any, name: str) -> bool:
    """True if a lazy package, such as trl or transformers, lists its names and not this one."""
    if not parent.is_init_module or name.startswith("__"):
        return False
    lazy = all(word in parent.source for word in (_DYNAMIC_NAMES[0], "TYPE_CHECKING"))
    named = re.search(rf"\b{name}\b", parent.source) or _on_disk(parent.filepath.parent, name)
    return lazy and not named


def _on_disk(folder: Path, name: str) -> bool:
    """True if a module is on disk. griffe skips compiled, unparsable and namespace ones."""
    return (folder / name).is_dir() or any(folder.glob(f"{name}.*"))


def _wrappers(decorated: Any) -> list[str]:
    """Return the decorators that may change the signature of a function or class."""
    paths = [decorator.callable_path for decorator in decorated.decorators]
    return [p for p in paths if p not in _KEEP_SIGNATURES and not _returns_argument(p, decorated)]


def _returns_argument(decorator: str, decorated: Any) -> bool:
    """True for a decorator of the upstream's own that returns what it is given."""
    try:
        function = decorated.modules_collection.get_member(decorator)
        source = function.source
        given = next(iter(function.parameters)).name
    except (*_UNRESOLVED, KeyError, AttributeError, StopIteration):
        return False
    lines = [line.split() for line in source.splitlines()]
    returned = {tuple(words[1:]) for words in lines if words[:1] == ["return"]}
    return returned == {(given,)} and [given, "="] not in (words[:2] for words in lines)


def _bind_error(function: Any, arguments: Arguments, takes_self: bool) -> str | None:
    """Return the message of the TypeError that Python would raise for the call, if any."""
    parameters = []
    for parameter in function.parameters:
        kind = getattr(inspect.Parameter, parameter.kind.name.upper())
        optional = parameter.default is not None and not parameter.kind.name.startswith("var_")
        default = None if optional else inspect.Parameter.empty
        parameters.append(inspect.Parameter(parameter.name, kind, default=default))
    try:
        signature = inspect.Signature(parameters)
    except ValueError:
        return None  # griffe has put a dataclass's fields in an order that Python would not.
    given = [None] * (arguments.positional + takes_self)
    keywords = dict.fromkeys(arguments.keywords)
    try:
        # An unknown keyword is named first, since it is usually the old name of what is missing.
        signature.bind_partial(*given, **keywords)
        if not arguments.unpacks:
            signature.bind(*given, **keywords)
    except TypeError as error:
        return str(error)
    return None
