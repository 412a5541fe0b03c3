"""Tells the controller when a rank imports, which no deadline counts, and which files it read."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from seqcheck.ranks.messages import Imported, Importing
from seqcheck.targets.user.libraries import user_modules


class ImportReporter:
    def __init__(self, send: Callable[[Any], None]) -> None:
        self._send, self._importing = send, False
        self._known = set(sys.modules)
        # Python has no public hook for the end of an import. `import` and `import_module` both
        # call this function for a module that is not loaded yet.
        machinery: Any = sys.modules["_frozen_importlib"]
        self._find_and_load, machinery._find_and_load = machinery._find_and_load, self._import

    def _import(self, name: str, *rest: Any) -> Any:
        in_main_thread = threading.current_thread() is threading.main_thread()
        if self._importing or name in sys.modules or not in_main_thread:
            return self._find_and_load(name, *rest)
        self._importing = True
        self._send(Importing())
        try:
            return self._find_and_load(name, *rest)
        finally:
            self._importing = False
            self._send(self._new_files())

    def report_the_rest(self) -> None:
        """Report the modules that came another way: from a path, or in a thread."""
        if len(sys.modules) != len(self._known):
            self._send(self._new_files())

    def _new_files(self) -> Imported:
        before, self._known = self._known, set(sys.modules)
        return Imported(tuple(user_modules(self._known - before).values()))
