"""Turns `file.py:name` or `module:name` into a target, and a Python object into such an address."""

import importlib
import importlib.util
import os
import sys
from contextlib import suppress
from dataclasses import replace
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from seqcheck.core.errors import CannotCheck, unknown
from seqcheck.core.layout import Layout
from seqcheck.core.observation import Crash
from seqcheck.targets.driver import keeping_recursion_limit
from seqcheck.targets.target import TAKE_ROWS, Target
from seqcheck.targets.user.libraries import is_users, module_file
from seqcheck.targets.user.loader import loader_parameters
from seqcheck.targets.user.parameters import OF_COLLATORS, Parameters
from seqcheck.tiny.models import tiny_tokenizer


def is_file(place: str) -> bool:
    """Return whether the first part of an address is a file's path, and not a module's name."""
    return place.endswith(".py") or os.sep in place


def import_target(address: str) -> Any:
    """Import and return the object at `file.py:name` or `module:name`."""
    place, _, name = address.rpartition(":")
    if is_file(place) and not Path(place).is_file():
        raise CannotCheck(f"There is no file {place}. Give its path from {Path.cwd()}.")
    try:
        with keeping_recursion_limit():
            if is_file(place):
                found: Any = _import_file(Path(place).resolve())
            else:
                _add_to_path(os.getcwd())
                found = importlib.import_module(place)
    except (Exception, SystemExit) as error:
        crash = Crash.of(error)
        places = [f" ({frame})" for frame in crash.frames if "importlib" not in frame]
        remedy = "Install what is missing" if isinstance(error, ImportError) else "Fix that"
        raise CannotCheck(
            f"{place} does not import. {crash.message}{''.join(places[-1:])}. "
            f"{remedy}, and run again."
        ) from None
    for part in name.split("."):
        if not hasattr(found, part):
            names = [n for n, v in vars(found).items() if callable(v) or isinstance(v, Target)]
            raise unknown(f"name in {place}:", part, [n for n in names if not n.startswith("_")])
        found = getattr(found, part)
    return found


def _add_to_path(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _import_file(path: Path) -> ModuleType:
    """Import a file with its folder on the path or, inside a package, as part of that package."""
    root = path.parent
    while (root / "__init__.py").exists():
        root = root.parent
    _prefer_modules_in(root)
    parts = path.relative_to(root).with_suffix("").parts
    # The file's own name may be that of another module, such as collections or datasets.
    name = ".".join(parts) if len(parts) > 1 else f"_seqcheck_target_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a .py file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Compile the source, since cached bytecode can miss an edit made within the same second.
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _prefer_modules_in(root: Path) -> None:
    """Make imports prefer this folder to the user's other folders, but not to libraries."""
    _Beside.folder = str(root)
    _add_to_path(_Beside.folder)
    if _Beside not in sys.meta_path:
        sys.meta_path.insert(0, _Beside)
    # Forget the user's modules that another folder has supplied under the same names.
    for name in list(sys.modules):
        file = module_file(name)
        top = name.partition(".")[0]
        if is_users(file) and top != "__main__" and (beside := _Beside.find_spec(top)):
            home = Path(str(beside.origin))
            home = home.parent if beside.submodule_search_locations else home
            if not Path(file).resolve().is_relative_to(home.resolve()):
                del sys.modules[name]


class _Beside:
    """Finds a module beside the target's file, unless a library has that name."""

    folder = ""

    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, [cls.folder]) if path is None else None
        if spec is None or spec.origin is None or name in sys.stdlib_module_names:
            return None
        usual = PathFinder.find_spec(name)
        return spec if usual is None or is_users(usual.origin or "") else None


def address_of(code: Any) -> tuple[str, bool]:
    """Return an address for the object, and whether another process could import it from there."""
    inner = code.function if isinstance(code, Target) else code
    inner = getattr(inner, "func", inner)
    named = inner if hasattr(inner, "__qualname__") else type(inner)
    module = sys.modules.get(named.__module__)
    file = getattr(module, "__file__", None)
    place = named.__module__
    if file and "site-packages" not in file:
        place = Path(os.path.relpath(file)).as_posix()
    names = [name for name, value in vars(module).items() if value is code] if module else []
    return f"{place}:{names[0] if names else named.__qualname__}", bool(names and file)


def as_target(code: Any, kind: str | None) -> Target:
    """Return the code as a `Target`, of this kind if one is given."""
    if isinstance(code, Target):
        return replace(code, kind=kind) if kind else code  # type: ignore[arg-type]
    if not callable(code):
        raise CannotCheck(
            f"The target is {code!r:.60}. Name a collate function, a class or a factory."
        )
    is_trainer = isinstance(code, type) and hasattr(code, "get_train_dataloader")
    return Target(code, kind=kind or ("trainer" if is_trainer else "sft"))  # type: ignore[arg-type]


def outline(code: Any, kind: str | None) -> tuple[str, list[Layout]]:
    """Return the kind of a user's target, and its default layouts."""
    target = as_target(code, kind)
    return target.kind, default_layouts(target)


def default_layouts(target: Target) -> list[Layout]:
    """Return the layouts that a user's target runs on when none is asked for."""
    if target.layouts:
        return [Layout.parse(item) if isinstance(item, str) else item for item in target.layouts]
    if target.kind == "sharder":
        return [Layout(cp=size) for size in (1, 2, 3, 4)]
    if target.kind == "loader" and "rank" in loader_parameters(target, {}):
        return [Layout(dp=size) for size in (1, 2, 3, 4)]
    if target.kind == "get_batch":
        return [Layout(), Layout(tp=2), Layout(cp=2), Layout(pp=3), Layout(tp=2, pp=2, cp=2)]
    return [Layout()]


def import_ahead(target: Target) -> None:
    """Import what seqcheck needs to call the target, so that a restarted process has it at once."""
    with suppress(ImportError):  # The driver says what is missing.
        if target.kind not in (*TAKE_ROWS, "rollout"):
            importlib.import_module("torch")
        elif "tokenizer" in Parameters(target.function).recognising(OF_COLLATORS, {}):
            tiny_tokenizer()
