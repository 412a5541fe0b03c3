"""The process that imports a target once, and then forks ranks from that warm state on demand.

The fork launcher starts one host for all ranks. torchrun starts one for each rank. Either way a
crash costs a fork, and not a launch.
"""

import gc
import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any

from seqcheck.environments.hiding import hide
from seqcheck.errors import CannotCheck, SetupFailed
from seqcheck.observation import Crash
from seqcheck.ranks import rank as rank_process
from seqcheck.ranks.lifetime import die_with_parent, end_tree


class Host:
    def __init__(self, folder: Path, connection: Connection) -> None:
        self.folder, self.connection = folder, connection
        self.driver: Any = None
        self.children: dict[int, int] = {}

    def load(self, job: Any, distributed: bool) -> Any:
        from seqcheck.targets.catalogue import load

        try:
            self.driver = load(job)
            if distributed or self.driver.spec.needs_ranks:
                import torch.distributed  # noqa: F401

                from seqcheck.ranks import gate  # noqa: F401
        except CannotCheck as error:
            return error
        except Exception as error:
            traceback.print_exc()
            crash = Crash.of(error)
            return SetupFailed(
                f"{job.target} could not be set up. {crash.message} ({crash.frames[-1]})"
            )
        # A collection in a child would write to every object's header, and so copy every page.
        gc.freeze()
        return self.driver.spec

    def layouts(self, address: str, kind: str | None) -> Any:
        from seqcheck.targets.user.loading import as_target, default_layouts, import_target

        try:
            return default_layouts(as_target(import_target(address), kind))
        except CannotCheck as error:
            return error

    def fork(self, ranks: list[int], world_size: int, distributed: bool) -> dict[int, int]:
        parent = os.getpid()
        sys.stdout.flush()
        sys.stderr.flush()
        for rank in ranks:
            pid = os.fork()
            if not pid:
                try:
                    die_with_parent(parent)
                    self.connection.close()
                    rank_process.serve(self.driver, self.folder, rank, world_size, distributed)
                except BaseException:
                    traceback.print_exc()
                finally:
                    os._exit(1)
            self.children[rank] = pid
        return self.children

    def reap(self) -> dict[int, int]:
        """End the ranks, and return their exit codes."""
        for pid in self.children.values():
            end_tree(pid)
        codes = {
            r: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for r, pid in self.children.items()
        }
        self.children = {}
        return codes


def main() -> None:
    die_with_parent()
    folder = Path(sys.argv[1])
    hide(os.environ.get("SEQCHECK_HIDDEN", "").split())
    connection = Client(str(folder / "socket"))
    connection.send(int(os.environ.get("RANK", 0)))
    host = Host(folder, connection)
    with suppress(EOFError, ConnectionError):
        while True:
            command, *arguments = connection.recv()
            connection.send(getattr(host, command)(*arguments))
    host.reap()
    os._exit(0)


if __name__ == "__main__":
    main()
