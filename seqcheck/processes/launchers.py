"""Starts one node's fork servers: by a fork, directly, under torchrun or `accelerate launch`."""

import faulthandler
import gc
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.pool import Pool
from pathlib import Path
from threading import Thread

import psutil

from seqcheck.core import secrets
from seqcheck.core.errors import SetupFailed
from seqcheck.environments.building import Environment
from seqcheck.processes import channel, lifetime
from seqcheck.stand_ins import device
from seqcheck.targets.user.constants import reachable

_EXIT_SECONDS = 10
_INHERITED_JOB = re.compile(
    r"(LOCAL_)?(RANK|WORLD_SIZE)$|MASTER_(ADDR|PORT)$"
    r"|(TORCHELASTIC|PET|ACCELERATE|PARALLELISM_CONFIG|FSDP|SLURM|OMPI|PMI|MV2)_"
)
"""Variables of a job that seqcheck may itself be running in, which its ranks must not join."""
_ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_QUIET = _ONE_THREAD | {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "PYTHONSAFEPATH": "1",
    # With this, and a rendezvous store that it does not host, torchrun listens on no port.
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
}
_FORKABLE = {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""With this, `torch.cuda.is_available()` leaves CUDA usable in a later fork."""
_NO_TF32 = {
    "NVIDIA_TF32_OVERRIDE": "0",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
    "TRITON_F32_DEFAULT": "ieee",
}
"""These turn TF32 off: its rounding is as large as the tolerance in fp32. The first of them holds
whatever a target sets."""
_LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


def holds_threads(code: object) -> bool:
    """True if `code` refers to a thread or a pool, which a fork would wait for without end."""
    values = reachable(code) if lifetime.other_threads() else []
    return any(isinstance(value, Thread | Executor | Pool) for value in values)


def _detach(log: Path) -> None:
    """Let go of the controller's terminal, and of settings that would change what a target does."""
    # Collecting the controller's garbage here would run its finalizers, and remove its files.
    gc.freeze()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = (
        open(number, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        for number in (1, 2)
    )
    faulthandler.disable()  # Under pytest, it writes to a copy of the terminal's descriptor.
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    warnings.simplefilter("ignore")
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """What to start on each node."""

    ranks: int | None = None
    """How many fork servers torchrun starts. With None, a single one is started directly."""
    accelerate_config: str | None = None
    device: str = "cpu"
    nodes: int = 1
    forked: bool = False
    """The one server is a fork of the controller, and its ranks have no process group."""


@dataclass(frozen=True)
class Addresses:
    """Where the nodes of one launch find the controller, and torchrun's rendezvous."""

    controller: str
    rendezvous: str
    own_address: str


class NodeLauncher:
    """One node's launcher process, and the scratch folder that its children share."""

    def __init__(self) -> None:
        lifetime.require_fork()
        try:
            # A socket's path is limited to about 100 bytes.
            short = None if len(tempfile.gettempdir()) < 70 else "/tmp"
            self.folder = Path(tempfile.mkdtemp(prefix="seqcheck-", dir=short)).absolute()
        except OSError as error:
            raise SetupFailed(f"Cannot make a scratch folder: {error}. Set TMPDIR.") from None
        self._process: psutil.Process | None = None
        self.log = self.folder / "launcher.log"
        self.socket_file = str(self.folder / "socket")

    def fork(self, serve: Callable[[], None]) -> None:
        """Call `serve` in a fork of the controller.

        A fork starts in milliseconds, and has the objects that cannot be imported by name.
        """

        def start() -> None:
            _detach(self.log)
            os.environ.update(_ONE_THREAD | _FORKABLE)
            serve()

        self.adopt(lifetime.fork(start))

    def adopt(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    def start(
        self,
        plan: LaunchPlan,
        environment: Environment,
        gpus: Sequence[str],
        addresses: Addresses | None,
    ) -> None:
        """Start the servers as new processes. `addresses` is given if there are several nodes."""
        addresses = addresses or Addresses(
            self.socket_file, str(self.folder / "rendezvous"), channel.LOOPBACK
        )
        variables = variables_outside_any_job() | _QUIET
        variables |= environment.variables(on_gpu=plan.device == "cuda")
        variables |= _device_variables(plan, ",".join(gpus))
        if addresses.own_address.startswith("127."):
            variables |= {f"{name}_SOCKET_IFNAME": _LOOPBACK_INTERFACE for name in ("GLOO", "NCCL")}
        variables |= {
            "TMPDIR": str(self.folder),
            channel.CONTROLLER: addresses.controller,
            # `accelerate launch` passes few of torchrun's flags on, and torchrun also reads these.
            "PET_NNODES": str(plan.nodes),
            "PET_LOCAL_ADDR": addresses.own_address,
            "PET_RDZV_ENDPOINT": addresses.rendezvous,
        }
        server = ("-m", "seqcheck.processes.fork_server", str(self.folder))
        with self.log.open("wb") as log:
            self._process = psutil.Popen(
                [sys.executable, *_launcher_arguments(plan), *server],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=partial(lifetime.die_with_parent, os.getpid()),
            )

    def exit_code(self, timeout: float = 0) -> int | None:
        """Return the launcher's exit code, or None if it is still running after the timeout."""
        with suppress(psutil.TimeoutExpired):
            if self._process:
                # The code is lost if the user's program ignores SIGCHLD.
                return int(self._process.wait(timeout) or 0)
        return None

    def output(self) -> list[str]:
        logs = sorted(self.folder.glob("*.log"), key=lambda path: path.stat().st_mtime)
        return [line for path in logs for line in last_lines(path)][-6:]

    def close(self) -> None:
        if (process := self._process) and self.exit_code() is None:
            if not isinstance(process, psutil.Popen):  # A fork kills its own descendants.
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
                self.exit_code(_EXIT_SECONDS)
            if self.exit_code() is None:
                lifetime.kill_tree(process.pid)
                process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class CopiedServer(NodeLauncher):
    """A fork of another launch's server. This process is not its parent, and cannot wait."""

    def exit_code(self, timeout: float = 0) -> int | None:
        with suppress(psutil.NoSuchProcess):
            if self._process and self._process.status() != psutil.STATUS_ZOMBIE:
                return None
        return 1

    def close(self) -> None:
        if self._process and self.exit_code() is None:
            lifetime.kill_tree(self._process.pid)
        self._process = None
        super().close()


def _device_variables(plan: LaunchPlan, gpus: str) -> dict[str, str]:
    variables = {device.VARIABLE: plan.device, "CUDA_VISIBLE_DEVICES": gpus}
    if plan.device != "cpu":
        variables |= _FORKABLE | _NO_TF32
    if plan.device != "cuda":
        variables["DS_ACCELERATOR"] = "cpu"  # Left to itself, DeepSpeed chooses MPS on a Mac.
    return variables


def _launcher_arguments(plan: LaunchPlan) -> list[str]:
    if plan.ranks is None:
        return []
    store = "store_type=file" if plan.nodes == 1 else "is_host=false"
    shared = ["--rdzv_backend=c10d", f"--rdzv_conf={store}", "--max_restarts=0"]
    if plan.accelerate_config is None:
        return ["-m", "torch.distributed.run", f"--nproc_per_node={plan.ranks}", *shared]
    # Override the config's machines, GPUs and port, which describe the user's cluster.
    overrides = ["--num_machines=1", "--machine_rank=0", "--gpu_ids=all", "--main_process_port=0"]
    return [
        *("-m", "accelerate.commands.launch", f"--config_file={plan.accelerate_config}"),
        *(f"--num_processes={plan.ranks}", *overrides, *shared),
    ]


def last_lines(path: Path, count: int = 6) -> list[str]:
    """Return the last lines of a log that are not blank, with secrets masked."""
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 4000))
        text = secrets.masker()(file.read(4000).decode(errors="replace"))
        return [line[:200] for line in text.splitlines() if line.strip()][-count:]
    return []


def variables_outside_any_job() -> dict[str, str]:
    """Return this process's environment without the variables of its distributed job."""
    return {k: v for k, v in os.environ.items() if not _INHERITED_JOB.match(k)}
