"""Runs the preflight of a TRL config in a new process, which imports pinned releases."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from seqcheck.core.errors import CannotCheck
from seqcheck.core.report import Report
from seqcheck.environments.building import environment
from seqcheck.environments.pins import Pins
from seqcheck.processes.lifetime import how_it_ended
from seqcheck.report.console import note
from seqcheck.targets.trl.trl_releases import TRL_LIBRARIES

_PROGRAM = """
import pickle, pathlib, sys
from seqcheck.environments.activating import activate
activate()
import seqcheck
path = pathlib.Path(sys.argv[1])
try:
    answer = seqcheck.preflight(**pickle.loads(path.read_bytes()))
except seqcheck.CannotCheck as error:
    answer = str(error)
path.write_bytes(pickle.dumps(answer))
"""


def on_releases(pins: Pins, arguments: dict[str, Any]) -> Report:
    """`arguments` are those of `preflight`."""
    variables = environment(pins, TRL_LIBRARIES, note).variables()
    with TemporaryDirectory(prefix="seqcheck-") as folder:
        path = Path(folder, "preflight")
        path.write_bytes(pickle.dumps(arguments))
        words = [sys.executable, "-P", "-c", _PROGRAM, str(path)]
        if code := subprocess.run(words, env=os.environ | variables).returncode:
            raise CannotCheck(f"The preflight on {', '.join(pins)} {how_it_ended(code)}.")
        answer: Report | str = pickle.loads(path.read_bytes())
    if isinstance(answer, str):
        raise CannotCheck(answer)
    return replace(answer, results=tuple(replace(r, pins=pins) for r in answer.results))
