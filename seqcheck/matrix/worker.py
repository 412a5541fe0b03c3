"""A process that runs cells one after another. Several workers let cells run in parallel."""

import gc
import os
import signal
import subprocess
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe

from seqcheck.core.errors import CannotCheck
from seqcheck.environments.building import Environment
from seqcheck.matrix import cell
from seqcheck.processes.hardware import Hardware
from seqcheck.processes.lifetime import (
    die_with_parent,
    interrupt_on_signals,
    kill_tree,
    require_fork,
)
from seqcheck.search.session import Session

_EXIT_SECONDS = 10


class Worker:
    """The runner's handle on a worker process.

    The runner sends a cell. The worker answers with any number of ("progress", step, done, total),
    and then with ("done", results, digests of the user's modules). A `CannotCheck` ends the run.
    """

    def __init__(self, hardware: Hardware, deadline: float | None) -> None:
        require_fork()
        self.hardware = hardware
        self.launch_key: object = None
        """Identifies the launch of its last cell, which is still open."""
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env=os.environ | Environment().variables(),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGTERM),
            )
        self.connection.send((hardware, deadline))

    def close(self, *, busy: bool = False) -> int:
        """End the process, and return its exit code. An idle worker ends by itself."""
        self.connection.close()
        if busy:
            self._process.terminate()
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_EXIT_SECONDS)
        kill_tree(self._process.pid)
        return self._process.wait()


def main() -> None:
    interrupt_on_signals()
    gc.set_threshold(50_000)
    connection = Connection(int(sys.argv[1]))
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):
        hardware, deadline = connection.recv()
        try:
            with Session(
                deadline=deadline,
                progress=lambda *at: connection.send(("progress", *at)),
                hardware=hardware,
                cores=1,  # The other cores run other cells.
            ) as session:
                while assignment := connection.recv():
                    planned, to_replay, session.logs = assignment
                    session.user_files = {}
                    results = cell.run(session, planned, to_replay)
                    connection.send(("done", results, session.user_files))
        except CannotCheck as error:
            connection.send(error)
    os._exit(0)


if __name__ == "__main__":
    main()
