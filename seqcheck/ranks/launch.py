"""Starts the hosts, directly or under torchrun, and talks to them."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from seqcheck.environments.building import Environment
from seqcheck.errors import CannotCheck, SetupFailed
from seqcheck.ranks.lifetime import die_with_parent, end_tree

START_DEADLINE = 600.0
"""Seconds for a launch and its imports. Many ranks importing on few cores need minutes."""

_INHERITED_JOB = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
    r"|(TORCHELASTIC|ACCELERATE|PARALLELISM_CONFIG|FSDP|SLURM|OMPI|PMI)_"
)
"""Variables of a job that seqcheck may itself be running in, which its ranks must not join."""
_QUIET_AND_LOCAL = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # With this, and a file for its rendezvous, torchrun itself listens on no port.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}


class Launch:
    """One set of running hosts. `torchrun_ranks` is None for the single host of a plain start."""

    def __init__(self, environment: Environment, torchrun_ranks: int | None) -> None:
        if not hasattr(os, "fork"):
            raise CannotCheck("This check forks worker processes, which needs Linux, macOS or WSL.")
        self.torchrun_ranks = torchrun_ranks
        # A socket's path is limited to about 100 bytes.
        self.folder = Path(
            tempfile.mkdtemp(
                prefix="seqcheck-", dir=None if len(tempfile.gettempdir()) < 70 else "/tmp"
            )
        )
        self.hosts: list[Connection] = []
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / "socket"))
        self._listener.listen(1024)
        self._listener.settimeout(0.2)
        command = ["-m", "seqcheck.ranks.host", str(self.folder)]
        if torchrun_ranks:
            command = [
                *(
                    "-m",
                    "torch.distributed.run",
                    "--nnodes=1",
                    f"--nproc-per-node={torchrun_ranks}",
                ),
                *("--rdzv-backend=c10d", "--rdzv-conf=store_type=file", "--local-addr=127.0.0.1"),
                *(f"--rdzv-endpoint={self.folder / 'rendezvous'}", "--max-restarts=0", *command),
            ]
        variables = {k: v for k, v in os.environ.items() if not _INHERITED_JOB.match(k)}
        variables |= (
            _QUIET_AND_LOCAL
            | environment.variables()
            | {"TMPDIR": str(self.folder), "PYTHONSAFEPATH": "1"}
        )
        with (self.folder / "host.log").open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, *command],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGKILL),
            )
        try:
            deadline = time.monotonic() + START_DEADLINE
            connections = [self.accept(deadline) for _ in range(torchrun_ranks or 1)]
            self.hosts = sorted(connections, key=lambda host: self.receive(host, deadline))
        except BaseException:
            self.close()
            raise

    def accept(self, deadline: float) -> Connection:
        while True:
            try:
                accepted, _ = self._listener.accept()
            except TimeoutError:
                self._check(deadline)
            else:
                accepted.setblocking(True)
                return Connection(accepted.detach())

    def receive(self, connection: Connection, deadline: float) -> Any:
        try:
            while not connection.poll(0.2):
                self._check(deadline)
            return connection.recv()
        except (EOFError, ConnectionError):
            raise self.failure("ended before it was ready") from None

    def ask(self, *commands: tuple[Any, ...]) -> list[Any]:
        """Send each host its command, or all of them the same one, and return their answers."""
        try:
            for host, command in zip(self.hosts, commands * len(self.hosts), strict=False):
                host.send(command)
        except ConnectionError:
            raise self.failure("ended") from None
        deadline = time.monotonic() + START_DEADLINE
        answers = [self.receive(host, deadline) for host in self.hosts]
        for answer in answers:
            if isinstance(answer, CannotCheck):
                raise answer
        return answers

    def _check(self, deadline: float) -> None:
        if self._process.poll() is not None:
            raise self.failure(f"ended with exit code {self._process.returncode}")
        if time.monotonic() > deadline:
            raise self.failure(f"was not ready after {START_DEADLINE:.0f} s")

    def failure(self, what: str) -> SetupFailed:
        who = "torchrun" if self.torchrun_ranks else "The worker process"
        logs = sorted(self.folder.glob("*.log"), key=lambda path: path.stat().st_mtime)
        output = [line for path in logs for line in last_lines(path)][-6:]
        return SetupFailed(
            "\n".join([f"{who} {what}." + " Its last output:" * bool(output), *output])
        )

    def close(self) -> None:
        if self._process.poll() is None:
            end_tree(self._process.pid)
        self._process.wait()
        for connection in self.hosts:
            connection.close()
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)


def last_lines(path: Path, count: int = 6) -> list[str]:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4000))
        return [
            line[:200] for line in file.read().decode(errors="replace").splitlines() if line.strip()
        ][-count:]
    return []
