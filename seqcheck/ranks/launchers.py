"""Starts one node's hosts: directly, under torchrun, or through `accelerate launch`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from seqcheck.core.errors import CannotCheck, SetupFailed
from seqcheck.environments.building import Environment
from seqcheck.ranks import channel
from seqcheck.ranks.lifetime import die_with_parent, end_tree
from seqcheck.targets import device

_INHERITED_JOB = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
    r"|(TORCHELASTIC|PET|ACCELERATE|PARALLELISM_CONFIG|FSDP|SLURM|OMPI|PMI)_"
)
"""Variables of a job that seqcheck may itself be running in, which its ranks must not join."""
_QUIET = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONSAFEPATH": "1",
    # With this, and a rendezvous that is not its own, torchrun itself listens on no port.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """What to start on each node."""

    ranks: int | None = None
    """The hosts that torchrun starts on it. None is a single host, and no launcher."""
    accelerate_config: str | None = None
    device: str = "cpu"
    nodes: int = 1


@dataclass(frozen=True)
class Meeting:
    """Where the nodes of one launch find the controller, and torchrun's rendezvous."""

    controller: str
    rendezvous: str
    own_address: str


class NodeLauncher:
    """One node's launcher process, and the scratch folder of all that it starts."""

    def __init__(self) -> None:
        if not hasattr(os, "fork"):
            raise CannotCheck("This check forks worker processes, which needs Linux, macOS or WSL.")
        try:
            # A socket's path is limited to about 100 bytes.
            short = None if len(tempfile.gettempdir()) < 70 else "/tmp"
            self.folder = Path(tempfile.mkdtemp(prefix="seqcheck-", dir=short))
        except OSError as error:
            raise SetupFailed(f"Cannot make a scratch folder: {error}. Set TMPDIR.") from None
        self._process: subprocess.Popen[bytes] | None = None

    def begin(
        self, start: LaunchPlan, environment: Environment, gpus: str | None, meeting: Meeting | None
    ) -> None:
        """`gpus` is the value for CUDA_VISIBLE_DEVICES, or None to leave it as it is."""
        variables = {k: v for k, v in os.environ.items() if not _INHERITED_JOB.match(k)}
        variables |= _QUIET | environment.variables() | {"TMPDIR": str(self.folder)}
        variables[device.VARIABLE] = start.device
        variables[channel.CONTROLLER] = (
            meeting.controller if meeting else str(self.folder / "socket")
        )
        if start.device == "cpu" or gpus is not None:
            variables["CUDA_VISIBLE_DEVICES"] = gpus or ""
        address = meeting.own_address if meeting else channel.LOOPBACK
        if address.startswith("127."):
            variables |= {f"{name}_SOCKET_IFNAME": _LOOPBACK_INTERFACE for name in ("GLOO", "NCCL")}
        # `accelerate launch` passes few of torchrun's flags on, and torchrun also reads these.
        variables |= {
            "PET_NNODES": str(start.nodes),
            "PET_LOCAL_ADDR": address,
            "PET_RDZV_ENDPOINT": meeting.rendezvous if meeting else str(self.folder / "rendezvous"),
        }
        with (self.folder / "host.log").open("wb") as log:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    *_launcher(start),
                    "-m",
                    "seqcheck.ranks.fork_server",
                    str(self.folder),
                ],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=partial(die_with_parent, os.getpid(), signal.SIGKILL),
            )

    def exit_code(self) -> int | None:
        return self._process.poll() if self._process else None

    def output(self) -> list[str]:
        logs = sorted(self.folder.glob("*.log"), key=lambda path: path.stat().st_mtime)
        return [line for path in logs for line in last_lines(path)][-6:]

    def close(self) -> None:
        if self._process:
            if self._process.poll() is None:
                end_tree(self._process.pid)
            self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _launcher(start: LaunchPlan) -> list[str]:
    if start.ranks is None:
        return []
    store = "store_type=file" if start.nodes == 1 else "is_host=false"
    shared = ["--rdzv_backend=c10d", f"--rdzv_conf={store}", "--max_restarts=0"]
    if start.accelerate_config is None:
        return ["-m", "torch.distributed.run", f"--nproc_per_node={start.ranks}", *shared]
    # The file's own machines, GPUs and port are those of the user's cluster.
    here = ["--num_machines=1", "--machine_rank=0", "--gpu_ids=all", "--main_process_port=0"]
    return [
        *("-m", "accelerate.commands.launch", f"--config_file={start.accelerate_config}"),
        *(f"--num_processes={start.ranks}", *here, *shared),
    ]


def last_lines(path: Path, count: int = 6) -> list[str]:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4000))
        text = file.read(4000).decode(errors="replace")
        return [line[:200] for line in text.splitlines() if line.strip()][-count:]
    return []
