"""Compiled packages: flash-attn, which is always there, and those that a trainer only imports.

This file imports no torch, since libraries look for packages before they import it.
"""

from __future__ import annotations

import ast
import builtins
import functools
import inspect
import linecache
import os
import sys
from importlib import import_module, machinery, metadata
from types import FrameType, ModuleType
from typing import Any

from ...observer.imports import after_import
from .patching import COMPILED, CannotPretend, do_nothing, note_use, wrapping

FLASH_VERSION = "2.8.3"
_CATCH_AN_IMPORT = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


class Hollow(type):
    """Anything of a package that is absent. It can be subclassed, and can decorate a function.

    It raises when it is called with a tensor, or outside an import.
    """

    def __getattr__(cls, name: str) -> Any:
        if name == "__version__":
            return "3.0.0"
        if name.startswith("__"):
            raise AttributeError(name)
        return hollow(f"{cls.absent}.{name}")

    def __getitem__(cls, _: Any) -> Any:
        return cls

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        tensor = getattr(sys.modules.get("torch"), "Tensor", ())
        computes = any(isinstance(each, tensor) for each in (*args, *kwargs.values()))
        if computes or not _is_importing():
            package = cls.absent.partition(".")[0]
            raise CannotPretend(
                f"{cls.absent} was called, and cannot be pretended: {package} is compiled code "
                "that is absent here. Turn off the option that uses it."
            )
        return cls


def hollow(name: str) -> Any:
    return Hollow(name.rpartition(".")[2], (), {"absent": name})


def _is_importing() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib"):
        frame = frame.f_back
    return frame is not None


@functools.cache
def _guarded_lines(file: str) -> list[range]:
    """Return the lines of a file on which a failed import is caught, and not raised again."""
    lines = []
    for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
        if isinstance(node, ast.Try):
            catches = any(map(_swallows, node.handlers))
        elif isinstance(node, ast.With):
            catches = "suppress(" in ast.unparse(node.items[0])
        else:
            continue
        if catches:
            lines.append(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return lines


def _swallows(handler: ast.ExceptHandler) -> bool:
    names = (
        {getattr(n, "id", "") for n in ast.walk(handler.type)} if handler.type else {"Exception"}
    )
    return bool(names & _CATCH_AN_IMPORT) and not isinstance(handler.body[-1], ast.Raise)


def _can_do_without(frame: FrameType | None) -> bool:
    """Return whether the code that led to an import has a fallback for its failure.

    That code is the chain of modules that are being imported, and the function that began it.
    """
    while frame:
        code = frame.f_code
        if "importlib" not in code.co_filename and code.co_name != "import_or_hollow":
            if any(frame.f_lineno in lines for lines in _guarded_lines(code.co_filename)):
                return True
            if code.co_flags & inspect.CO_OPTIMIZED:
                return False
        frame = frame.f_back
    return False


def _absent(name: str) -> Any:
    note_use(f"{name.partition('.')[0]} is imported, and what is absent of it is never called")
    return hollow(name)


class Metadata(metadata.Distribution):
    """The metadata of a package that is not installed, and the finder that serves it."""

    find_spec = invalidate_caches = do_nothing

    def __init__(self, package: str, release: str) -> None:
        self._package = package
        self._release = release

    def read_text(self, filename: str) -> str | None:
        texts = {
            "METADATA": f"Name: {self._package}\nVersion: {self._release}\n",
            "top_level.txt": f"{self._package}\n",
        }
        return texts.get(filename)

    def locate_file(self, path: Any) -> Any:
        return path

    def find_distributions(self, context: Any = None) -> list[Any]:
        name = getattr(context, "name", None) or self._package
        is_asked = name.lower().replace("-", "_") == self._package
        # A search of other folders than the process's own is not about what can be imported.
        is_here = getattr(context, "path", sys.path) is sys.path
        return [self] if is_asked and is_here else []


def pretend_installed(package: str, release: str) -> None:
    """Let a check of the package's version pass, if the package is absent."""
    sys.meta_path.append(Metadata(package, release))


class FlashFinder:
    """Serves the modules of flash-attn, even where the real one is installed."""

    create_module = invalidate_caches = do_nothing

    @functools.cached_property
    def _modules(self) -> dict[str, dict[str, Any]]:
        from .flash_attention import flash_modules

        return flash_modules()

    def find_spec(self, name: str, *_: Any) -> Any:
        loader: Any = self
        is_ours = name == "flash_attn" or (name.startswith("flash_attn.") and name in self._modules)
        return machinery.ModuleSpec(name, loader, is_package=True) if is_ours else None

    def exec_module(self, module: ModuleType) -> None:
        import torch  # noqa: F401  It is pretended as it is imported, and must come first.

        def missing(name: str) -> Any:
            is_submodule = f"{module.__name__}.{name}" in self._modules
            if name.startswith("__") or is_submodule or not _is_unguarded_import(sys._getframe(1)):
                raise AttributeError(name)
            return _absent(f"{module.__name__}.{name}")

        vars(module).update(self._modules[module.__name__])
        vars(module).update(__version__=FLASH_VERSION, __getattr__=missing)


def _is_unguarded_import(frame: FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return line.lstrip().startswith("from ") and not _can_do_without(frame)


def _interpret_triton(libdevice: Any) -> None:
    """Give Triton's interpreter the functions of libdevice, which return nothing there."""
    language = sys.modules["triton.language"]
    libdevice.expm1 = lambda x: language.exp(x) - 1
    libdevice.log1p = lambda x: language.log(1 + x)
    libdevice.tanh = lambda x: 2 * language.sigmoid(2 * x) - 1
    libdevice.rsqrt = lambda x: 1 / language.sqrt(x)
    for name in ("exp", "exp2", "log", "log2", "sqrt", "erf"):
        setattr(libdevice, name, lambda x, name=name: getattr(language, name)(x))


def _note_triton(interpreter: Any) -> None:
    @wrapping(interpreter.GridExecutor, "__call__")
    def launch(real: Any, *args: Any, **kwargs: Any) -> Any:
        note_use("Triton's kernels run in its interpreter")
        return real(*args, **kwargs)


def _serve_hub_kernels(kernels: Any) -> None:
    @wrapping(kernels, "get_kernel")
    def get_kernel(real: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
        is_flash = "flash-attn" in repo_id
        return import_module("flash_attn") if is_flash else real(repo_id, *args, **kwargs)


def pretend_packages() -> None:
    sys.meta_path[:0] = [FlashFinder(), Metadata("flash_attn", FLASH_VERSION)]
    real_import = builtins.__import__

    def import_or_hollow(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        """A hollow package stays out of `sys.modules`, so code that looks for it finds none."""
        try:
            return real_import(name, globals, locals, fromlist, level)
        except Exception as error:
            package = name.partition(".")[0]
            missing = str(error.name) if isinstance(error, ModuleNotFoundError) else ""
            is_absent = package in COMPILED and missing.partition(".")[0] == package
            if level or not is_absent or _can_do_without(sys._getframe(1)):
                # Leave this frame out, which would stand between every two of a failed import.
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                raise
            return _absent(name if fromlist else package)

    builtins.__import__ = import_or_hollow
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["USE_HUB_KERNELS"] = "0"  # They are compiled for a GPU.
    after_import("kernels", _serve_hub_kernels)
    after_import("triton.language.extra.libdevice", _interpret_triton)
    after_import("triton.runtime.interpreter", _note_triton)
