"""Makes a running process import an overlay's packages, so that one launch serves any pins."""

import _imp
import hashlib
import marshal
import os
import pkgutil
import sys
from collections.abc import Collection
from importlib import machinery
from importlib.util import MAGIC_NUMBER
from pathlib import Path
from types import CodeType
from typing import Any

OVERLAY = "SEQCHECK_OVERLAY"
HIDDEN = "SEQCHECK_HIDDEN"


def activate(place: int = 0) -> None:
    """Use the environment that `Environment.variables` has described in `os.environ`.

    If the overlay is not yet in `sys.path`, it goes to that place.
    """
    if not (overlay := os.environ.get(OVERLAY)):
        return
    if overlay not in sys.path:
        # torch has imported a few packages that an overlay may hold too, such as dill and tqdm.
        replaced = {module.name for module in pkgutil.iter_modules([overlay])}
        for name in [name for name in sys.modules if name.partition(".")[0] in replaced]:
            del sys.modules[name]
        sys.path.insert(place, overlay)
    _hide(os.environ[HIDDEN].split())
    _share_bytecode(overlay, Path(overlay).parents[2] / "bytecode")


def _hide(names: Collection[str]) -> None:
    """Make these top-level modules and distributions look as if they were not installed."""

    class HidingFinder(machinery.PathFinder):
        @classmethod
        def find_spec(cls, fullname: str, path: Any = None, target: Any = None) -> Any:
            return None if fullname in names else super().find_spec(fullname, path, target)

        @staticmethod
        def find_distributions(*args: Any, **kwargs: Any) -> Any:
            found: Any = machinery.PathFinder.find_distributions(*args, **kwargs)
            return (d for d in found if d._normalized_name.replace("_", "-") not in names)

    sys.meta_path[:] = [HidingFinder if f is machinery.PathFinder else f for f in sys.meta_path]


def _share_bytecode(overlay: str, folder: Path) -> None:
    """Cache the overlay's bytecode by each file's content, in one folder for all overlays.

    Compiling takes longer than importing, and most files are the same in many overlays.
    """

    class SharedBytecodeLoader(machinery.SourceFileLoader):
        def get_code(self, fullname: str) -> CodeType:
            source = self.get_data(self.path)
            key = hashlib.sha256(MAGIC_NUMBER + bytes([sys.flags.optimize]) + source).hexdigest()
            file = folder / key[:32]
            try:
                code: CodeType = marshal.loads(file.read_bytes())
            except (OSError, EOFError, ValueError):
                code = self.source_to_code(source, self.path)
                self.set_data(str(file), marshal.dumps(code))  # Atomic, and silent if read-only.
            _imp._fix_co_filename(code, self.path)  # type: ignore[attr-defined]
            return code

    finder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (SharedBytecodeLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def hook(path: str) -> Any:
        if not Path(path).is_relative_to(overlay):
            raise ImportError(path)
        return finder(path)

    sys.path_hooks.insert(0, hook)
    sys.path_importer_cache.pop(overlay, None)
