"""What `sitecustomize` does in every Python process of a command.

The command's environment may lack seqcheck. It imports this file, and those that it names, from the
package `seqcheck_parts`, which is seqcheck's folder without its `__init__.py`.
"""

from __future__ import annotations

import functools
import json
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from typing import Any

from ..environments.activating import activate
from ..observer import startup
from ..observer.files import append
from ..observer.imports import after_import

REHEARSAL = "SEQCHECK_REHEARSAL"
"""The variable that asks for pretended GPUs. It holds the arguments of `_rehearse`, as JSON."""
PREFLIGHT = "SEQCHECK_PREFLIGHT"
"""The variable that scales the job down, with the arguments of `_scale_down`."""


def customize(site: str) -> None:
    """Set the process up. `site` is the folder of the `sitecustomize` that calls this."""
    # A PYTHONPATH that the command sets comes before the pins, as before installed packages.
    activate(place=len(set(os.environ["PYTHONPATH"].split(os.pathsep))))
    if REHEARSAL in os.environ:
        _rehearse(**json.loads(os.environ[REHEARSAL]))
        startup.at_startup(on_rerun=_keep_pretended_gpus)
    else:
        startup.at_startup()
    if PREFLIGHT in os.environ:
        _scale_down(**json.loads(os.environ[PREFLIGHT]))
    # Ours took the place of any `sitecustomize` that the environment has, so run that one too.
    spec = PathFinder.find_spec("sitecustomize", [path for path in sys.path if path != site])
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sitecustomize"])


def _keep_pretended_gpus() -> None:
    """Let a rerun go on using the GPUs, which are otherwise lost to a forked process."""
    from ..stand_ins.gpu.patching import PRETENCE

    PRETENCE.used_by = PRETENCE.used_by and os.getpid()


def _scale_down(folder: str, ranks: int, memory: int, passes: int) -> None:
    from ..stand_ins.scaling import launchers, short_steps
    from ..tiny.copies import load_tiny_copies

    @functools.cache
    def note(what: str) -> None:
        append(folder, "scaled", what + "\n")

    @functools.cache
    def skim() -> Any:
        from ..observer.skimming import Skim

        return Skim(folder, memory, passes, note)

    launchers.start_at_most(ranks, note)
    short_steps.shorten_steps(note, lambda loader: skim().loaders.read_evaluation(loader))
    load_tiny_copies(folder, note)
    after_import("torch", lambda _: skim())


def _rehearse(folder: str, gpus: int | None) -> None:
    from ..stand_ins.gpu.packages import pretend_packages
    from ..stand_ins.gpu.patching import PRETENCE

    def report(description: str) -> None:
        append(folder, "stand-ins", description + "\n")

    def pretend(_: Any) -> None:
        from ..stand_ins.gpu.pretending import pretend_torch

        pretend_torch()

    def complete_megatron(_: Any) -> None:
        from ..targets.megatron import stand_ins

        stand_ins.add_typing_override()
        stand_ins.use_plain_thd_index()
        stand_ins.complete_local_layers()

    PRETENCE.gpus = gpus
    PRETENCE.report = report
    pretend_packages()
    after_import("torch", pretend)
    after_import("megatron", complete_megatron)
