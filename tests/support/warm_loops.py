"""Runs the scripts in loops/ under the observer, forked from a process that has imported torch.

Only the start of the processes differs from a real `seqcheck run`.
"""

import os
import runpy
import signal
import socket
import sys
import time
import traceback
from pathlib import Path

from seqcheck.command import observing, runner
from seqcheck.command.execution import Ending
from seqcheck.observer import startup
from seqcheck.processes.lifetime import fork

LOOPS = Path(__file__).parents[1] / "loops"
TORCHRUN = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=gpu"]


def edited(name, folder, *edits):
    """A copy of a loop, or of any script, in which each old text has become the one after it."""
    path = name if isinstance(name, Path) else LOOPS / f"{name}.py"
    text = path.read_text()
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    (folder / path.name).write_text(text)
    return str(folder / path.name)


def run(command, max_examples=1, **options):
    """Run a command with no search, unless `max_examples` is given."""
    return runner.run(command, max_examples=max_examples, **options)


def use_forks(monkeypatch):
    """A command is then `RANKS SCRIPT ARGUMENT...`."""
    import torch._dynamo  # noqa: F401
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM  # noqa: F401

    monkeypatch.setattr(observing, "execute", _execute)


def _execute(command, deadline, is_done, meanwhile=lambda _: None):
    world, *argv = command.words
    variables = command.variables
    log = Path(command.scratch.name, "log")
    log.touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}

    def as_rank(rank):
        import atexit

        import torch

        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(int(os.environ.get("ALARM", 120)))
        torch.set_num_threads(1)
        sys.stdout = sys.stderr = log.open("a", buffering=1)
        os.environ.update(variables)
        if world != "1":
            os.environ.update(place, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=world)
        atexit._clear()
        startup.at_startup()
        sys.argv = argv
        sys.path.append(variables["PYTHONPATH"].split(os.pathsep)[0])
        try:
            runpy.run_path(argv[0], run_name="__main__")
        except BaseException as error:
            traceback.print_exc()
            sys.last_value = error
            atexit._run_exitfuncs()
            os._exit(1)
        atexit._run_exitfuncs()

    ranks = [fork(lambda rank=rank: as_rank(rank)) for rank in range(int(world))]
    codes = {}
    while len(codes) < len(ranks) and not (stopped := is_done()):
        time.sleep(0.01)
        codes |= dict(os.waitpid(pid, os.WNOHANG) for pid in ranks if pid not in codes)
        codes.pop(0, None)
    for pid in set(ranks) - set(codes):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    problem = f"The ranks ended with {codes}." if any(codes.values()) else ""
    ending = Ending(problem, problem and "failed", stopped, log.read_text())
    meanwhile(ending)
    return ending
