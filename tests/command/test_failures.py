"""No crash, full disk or signal passes for a good run, and none leaves anything behind."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from processes import alive, wait_for
from verdicts import ROOT

from seqcheck import Report

OWN_DATA = (ROOT / "tests/loops/own_data.py").read_text()
RANKS = """
import os, signal, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
if dist.get_rank() == 1:
    {death}
try:
    dist.barrier()
finally:
    print("noise\\n" * 50)
"""
TWO = (
    "export MASTER_ADDR=127.0.0.1 MASTER_PORT=$1 WORLD_SIZE=2 GLOO_SOCKET_IFNAME=lo;"
    "RANK=1 $0 train.py & RANK=0 $0 train.py"
)


def said(done):
    return " ".join(done.output.split())


@pytest.fixture
def waiting(tmp_path):
    """`seqcheck run` in a process of its own, on a command that has started and waits."""
    (tmp_path / "scratch").mkdir()
    script = "setsid sleep 600 & echo $! $PPID > pids; exec sleep 600"
    (tmp_path / "pids").touch()
    words = ["run", "--json", "run.json", "--allow-write", "pids", "--", "sh", "-c", script]
    variables = os.environ | {"TMPDIR": str(tmp_path / "scratch")}
    with subprocess.Popen(
        [sys.executable, "-m", "seqcheck", *words],
        cwd=tmp_path,
        env=variables,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (1, 2, 3)],
    ) as process:
        wait_for((tmp_path / "pids").read_text)
        process.keeper = int((tmp_path / "pids").read_text().split()[1])
        family = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        yield process
        process.kill()
    wait_for(lambda: not any(map(alive, family)), 20)
    assert list((tmp_path / "scratch").iterdir()) == []


@pytest.mark.parametrize("name", ["SIGHUP", "SIGTERM", "SIGINT", "SIGQUIT"])
def test_a_signal_leaves_a_report_that_says_so(waiting, tmp_path, name):
    waiting.send_signal(getattr(signal, name))
    assert waiting.wait(30) == 130
    assert Report.load(tmp_path / "run.json").exit_code == 2


@pytest.mark.parametrize("name", ["SIGKILL", "SIGTERM"])
def test_a_killed_keeper_is_an_error(waiting, tmp_path, name):
    os.kill(waiting.keeper, getattr(signal, name))
    assert waiting.wait(30) == 2
    assert Report.load(tmp_path / "run.json").exit_code == 2


def test_the_keeper_cleans_up_after_seqcheck_is_killed(waiting):
    waiting.kill()
    assert waiting.wait(30) == -signal.SIGKILL


@pytest.mark.parametrize(
    "death",
    [
        "raise ValueError",
        pytest.param("import os; os.kill(os.getpid(), 9)", marks=pytest.mark.long),
    ],
)
def test_a_shell_cannot_hide_that_training_died(cli, death):
    Path("train.py").write_text(OWN_DATA + death)
    done = cli("run", "--", "sh", "-c", f"{sys.executable} train.py | cat")
    assert (done.exit_code, "but a process that trained" in said(done)) == (2, True)


STARTS_AND_LEAVES = """import subprocess, sys
child = subprocess.Popen([sys.executable, "train.py"], stdout=subprocess.PIPE)
next(line for line in child.stdout if line == b"trained\\n")
"""


@pytest.mark.parametrize("code", [0, pytest.param(3, marks=pytest.mark.long)])
def test_a_rank_that_outlasts_the_command_is_waited_for(cli, code):
    ending = f"import sys, time; print('trained', flush=True); time.sleep(1); sys.exit({code})"
    Path("train.py").write_text(OWN_DATA + ending)
    Path("start.py").write_text(STARTS_AND_LEAVES)
    done = cli("run", "--no-reruns", "--", sys.executable, "start.py")
    assert done.exit_code == (2 if code else 0), said(done)
    assert ("that trained exited with code 3" in said(done)) == bool(code)


def test_a_job_that_outlives_a_full_disk_does_not_pass(cli):
    """Past a limit on a file's size, a write fails as it does on a full disk."""
    limit = "    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1, 1))\n"
    Path("train.py").write_text(OWN_DATA.replace('    print("step"', f'{limit}    print("step"'))
    done = cli("run", "--", sys.executable, "train.py")
    assert (done.exit_code, "What the observer saw was lost" in said(done)) == (2, True)


@pytest.mark.parametrize("then", ["", pytest.param("; true", marks=pytest.mark.long)])
def test_a_job_that_fills_a_real_disk_does_not_pass(tmp_path, then):
    as_root = ["unshare", "--map-root-user", "--mount"]
    if subprocess.run([*as_root, "true"], timeout=30).returncode:
        pytest.skip("This system lets no test mount a small disk.")
    (tmp_path / "disk").mkdir()
    (tmp_path / "train.py").write_text(OWN_DATA)
    job = f"{sys.executable} train.py; cat /dev/zero > $SEQCHECK_OUTPUT/big{then}"
    script = (
        "mount -t tmpfs -o size=16m tmpfs disk;"
        f"TMPDIR=$PWD/disk {sys.executable} -m seqcheck run --json run.json -- sh -c '{job}';"
        "echo $? $(ls disk)"
    )
    output = subprocess.check_output([*as_root, "sh", "-c", script], cwd=tmp_path, timeout=120)
    assert output.splitlines()[-1] == b"2"
    assert b"No space left" in output
    assert Report.load(tmp_path / "run.json").exit_code == 2


def test_a_flood_of_output_takes_no_disk(cli):
    script = 'yes | head -c 200000000; du -sm "$SEQCHECK_OUTPUT/../.." 2>&- | cut -f1; exit 1'
    done = cli("run", "--", "sh", "-c", script.replace("du -sm", "du -sxm"))
    assert int(said(done).partition("”")[0].split()[-1]) < 20


@pytest.mark.parametrize(
    ("death", "message"),
    [
        ("raise KeyError('labels')", "Rank 1 raised KeyError at train.py:6"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "These only lost touch with it: 0"),
    ],
)
def test_the_error_shown_is_that_of_the_rank_that_crashed(cli, death, message):
    import socket

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    Path("train.py").write_text(RANKS.format(death=death))
    done = cli("run", "--deadline", 120, "--", "sh", "-c", TWO, sys.executable, port)
    assert (done.exit_code, message in said(done)) == (2, True), done.output
    assert "Connection closed" not in said(done)
