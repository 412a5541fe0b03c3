"""Runs a command in a sandbox, to its end or to a deadline, and leaves no process behind.

A *keeper* process holds the sandbox. As the parent of every orphan, it can find even those that
left the session. It answers over a pipe, so that neither a full disk nor its death can pass for
a command that succeeded.
"""

import os
import shutil
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from threading import Thread
from typing import IO, NamedTuple

import psutil

from seqcheck.core.errors import CannotCheck
from seqcheck.observer.files import name_of
from seqcheck.processes import lifetime
from seqcheck.sandbox.access import Access, Account, Unprotected

MOST_OUTPUT = 1 << 16
"""Only so many bytes at the end of a command's output are held, and only in memory."""
WAYS = (True, False)
"""Whether each way to protect files, in the order in which they are tried, is a private view."""
_MARK = "SEQCHECK_SCRATCH"
_GRACE = 30
"""The seconds for which a rank may outlast the command, as one that rank 0 started often does."""


@dataclass(frozen=True)
class Command:
    words: Sequence[str]
    variables: Mapping[str, str]
    access: Access
    scratch: TemporaryDirectory[str]
    spared: Callable[[], set[int]] = set
    """Gives the processes that are to outlive the command, until its sandbox is taken down."""
    trainers: Callable[[], set[str]] = set
    """Gives the names of the processes that have begun to train."""


@dataclass(frozen=True)
class Ending:
    problem: str = ""
    """What went wrong with the command, as a sentence."""
    cause: str = ""
    stopped: bool = False
    """seqcheck ended it, after the steps that were asked for."""
    output: str = ""
    account: Account = field(default_factory=Account)

    @property
    def is_whole(self) -> bool:
        return not self.problem and not self.stopped


def hang(deadline: float) -> Ending:
    problem = f"The command hangs, or is slow: it had not ended after {deadline:g} s."
    return Ending(f"{problem} --deadline gives it longer.", "hang")


class _Interim(NamedTuple):
    """The command has ended, and its sandbox still stands."""

    ending: Ending


Answer = Ending | Unprotected
Meanwhile = Callable[[Ending], None]


def execute(
    command: Command,
    deadline: float,
    is_done: Callable[[], bool],
    meanwhile: Meanwhile = lambda _: None,
) -> Ending:
    """`meanwhile` is called once the command has ended, while the spared processes still run."""
    lifetime.require_fork()
    _check_program(command.words[0], command.variables["PATH"])
    import_module("seqcheck.sandbox.sandbox")  # Here, or each keeper would import it anew.
    obstacles = []
    for has_view in WAYS:
        try:
            return _watch(command, has_view, deadline, is_done, meanwhile)
        except Unprotected as obstacle:
            obstacles.append(str(obstacle))
    raise CannotCheck(
        "The command was not started, since this system cannot keep it from changing your files: "
        f"{'; '.join(dict.fromkeys(obstacles))}. Run seqcheck on Linux 5.12 or later, as in a "
        "container. If the command may change any file, say so: --allow-write /"
    )


def _check_program(program: str, path: str) -> None:
    if shutil.which(program, path=path):
        return
    why = "cannot be executed" if os.path.exists(program) else "was not found"
    hint = f" Try `python {program}`." if program.endswith(".py") else ""
    hint = " Put `env` before variables." if "=" in program else hint
    hint = " Give its words apart, not in quotes." if " " in program else hint
    raise CannotCheck(f"The command {program!r} {why}.{hint}")


def _watch(
    command: Command,
    has_view: bool,
    deadline: float,
    is_done: Callable[[], bool],
    meanwhile: Meanwhile,
) -> Ending:
    ours, theirs = Pipe(duplex=False)

    def keep() -> None:
        ours.close()
        _keep(command, has_view, theirs)

    with theirs:
        keeper = lifetime.fork(keep)
    first = None
    try:
        cut_short = _wait(ours, deadline, is_done)
        if cut_short:
            os.kill(keeper, signal.SIGUSR1)
        with suppress(EOFError, OSError):
            first = ours.recv()
        if isinstance(first, _Interim):
            meanwhile(cut_short or first.ending)
    finally:
        answer = _end(keeper, ours, command.scratch.name, first)
    if isinstance(answer, Unprotected):
        raise answer
    if cut_short and answer.cause != "keeper":
        return replace(cut_short, output=answer.output, account=answer.account)
    return answer


def _wait(keeper: Connection, deadline: float, is_done: Callable[[], bool]) -> Ending | None:
    """Return once the keeper has answered, or else with the reason to end the command."""
    end = time.monotonic() + deadline
    while not keeper.poll(0.02):
        if is_done():
            return Ending(stopped=True)
        if time.monotonic() > end:
            return hang(deadline)
    return None


def _end(
    keeper: int, connection: Connection, scratch: str, answer: Answer | _Interim | None
) -> Answer:
    os.kill(keeper, signal.SIGTERM)
    with connection, suppress(EOFError, OSError):
        while not isinstance(answer, Answer):
            answer = connection.recv()
    code = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    if isinstance(answer, Answer):
        return answer
    with suppress(ProcessLookupError):
        os.killpg(keeper, signal.SIGKILL)
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(_MARK) == scratch:
                process.kill()
    how = lifetime.how_it_ended(code)
    return Ending(f"The process in which seqcheck ran the command {how}.", "keeper")


def _keep(command: Command, has_view: bool, controller: Connection) -> None:
    parent = os.getppid()
    lifetime.adopt_orphans()
    signals: set[int] = set()
    for number in (signal.SIGTERM, signal.SIGUSR1):  # The second ends only the command.
        signal.signal(number, lambda number, _: signals.add(number))
    answer: Answer
    try:
        answer = _run(command, has_view, signals, controller)
    except Unprotected as obstacle:
        answer = obstacle
    except OSError as error:
        answer = Ending(f"seqcheck could not keep the command's files: {error}.", "keeper")
    with suppress(BrokenPipeError):
        controller.send(answer)
    if os.getppid() != parent:
        command.scratch.cleanup()


def _run(command: Command, has_view: bool, signals: set[int], controller: Connection) -> Ending:
    from seqcheck.sandbox.sandbox import Sandbox  # Imported late: Windows lacks what it needs.

    sandbox = Sandbox(Path(mkdtemp(dir=command.scratch.name)), command.access, has_view)
    try:
        process = sandbox.start(command.words, {**command.variables, _MARK: command.scratch.name})
    except OSError as error:
        return Ending(f"The command failed: it could not be started: {error.strerror}.", "failed")
    output = bytearray()
    reading = Thread(target=_read, args=(process.stdout, output), daemon=True)
    reading.start()
    while process.poll() is None and not signals:
        time.sleep(0.005)
    code = process.returncode
    end = time.monotonic() + _GRACE
    while code == 0 and _is_training(command) and not signals and time.monotonic() < end:
        time.sleep(0.02)
    ending = Ending()
    if code != 0:
        how = "was told to stop" if code is None else lifetime.how_it_ended(code)
        ending = Ending(f"The command failed: it {how}.", "failed")
    lifetime.kill_descendants_but(command.spared())
    with suppress(BrokenPipeError):
        controller.send(_Interim(replace(ending, account=Account(exit_codes=sandbox.exit_codes))))
    while signal.SIGTERM not in signals:
        time.sleep(0.005)
    lifetime.kill_descendants()
    reading.join(1)
    return replace(ending, output=output.decode(errors="replace"), account=sandbox.finish())


def _is_training(command: Command) -> bool:
    names = command.trainers()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            if name_of(process.pid) in names and process.status() != psutil.STATUS_ZOMBIE:
                return True
    return False


def _read(pipe: IO[bytes], output: bytearray) -> None:
    while data := os.read(pipe.fileno(), MOST_OUTPUT):
        output += data
        del output[:-MOST_OUTPUT]
