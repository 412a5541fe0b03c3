"""What protecting files and the network adds to an observed command."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from seqcheck.command import execution, records
from seqcheck.command.inputs import GeneratedFiles
from seqcheck.command.settings import Settings
from seqcheck.command.workspace import Workspace, scratch_folder
from seqcheck.environments.building import Environment
from seqcheck.sandbox.access import Access

ROOT = Path(__file__).parents[1]
TRL = ["trl", "sft", "--config", f"{{config:{ROOT}/examples/run/trl.yaml}}"]
COMMANDS = {
    "torch alone": [sys.executable, f"{ROOT}/tests/loops/own_data.py"],
    "loop": [sys.executable, f"{ROOT}/examples/run/loop.py", "{model}", "{data}"],
    "trl": TRL,
}


def seconds(words, is_protected):
    began = time.perf_counter()
    scratch = scratch_folder()
    with scratch:
        folder = Path(scratch.name, "work")
        inputs = GeneratedFiles(folder / "inputs", Settings(), 0, {})
        space = Workspace(folder, inputs, {}, None)
        inputs.write(records.first_case(Settings(), 0))
        words = space.filled(words)
        once = {"reruns": False, "forks": False, "seeds": {}}
        variables = space.variables(Environment(), None, None, space.events, **once)
        if is_protected:
            job = execution.Command(words, variables, Access(paths=(space.folder,)), scratch)
            assert execution.execute(job, 600, space.events.is_done).is_whole
        else:
            subprocess.run(words, env=variables, check=True, capture_output=True, timeout=600)
    return time.perf_counter() - began


@pytest.mark.parametrize("way", ["view", "refusing"])
@pytest.mark.parametrize("name", COMMANDS)
def test_protection(benchmark, record, monkeypatch, name, way):
    """The two take turns, so that a busy machine slows both."""
    monkeypatch.setattr(execution, "WAYS", (way == "view",))
    pairs = []

    def both():
        pairs.append([seconds(COMMANDS[name], is_protected) for is_protected in (False, True)])

    benchmark.pedantic(both, rounds=7)
    record("unprotected", *map(min, zip(*pairs, strict=True)), 1 / 1.05)
