"""What differs on other systems and clusters, imitated here."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from verdicts import ROOT, assert_clean

import seqcheck

AS_ON_WINDOWS = """
import os, signal, socket, sys
import psutil, filelock, multiprocessing.connection, asyncio  # These have their own Windows code.
del os.fork, os.killpg, os.setsid, signal.SIGKILL, signal.SIGUSR1, signal.SIGCHLD, signal.setitimer
del socket.AF_UNIX
sys.modules.update(resource=None, fcntl=None)
from seqcheck.cli import main
main()
"""
COLLATOR = "def collate(rows):\n    raise KeyError('it was called')"
GET_BATCH = """
import os, seqcheck

def get_batch(loader, layout):
    assert os.environ["DS_ACCELERATOR"] == "cpu"
    return next(loader)

target = seqcheck.Target(get_batch, kind="get_batch", layouts=["dp=1"])
"""


def run(*words, **options):
    return subprocess.run(words, text=True, capture_output=True, timeout=600, **options)


@pytest.mark.parametrize(
    ("words", "code", "says"),
    [
        ("check mine.py:collate --max-examples=2 --set=container=list", 1, "it was called"),
        ("check reference --layout=tp=2", 2, "needs Linux, macOS or WSL"),
        ("matrix --only=reference", 2, "needs Linux, macOS or WSL"),
    ],
)
def test_windows_checks_a_collator_and_is_told_that_it_has_no_ranks(tmp_path, words, code, says):
    (tmp_path / "mine.py").write_text(COLLATOR)
    done = run(sys.executable, "-c", AS_ON_WINDOWS, *words.split(), cwd=tmp_path)
    said = done.stdout + done.stderr
    assert (done.returncode, says in said, "Traceback" in said) == (code, True, False), said


@pytest.mark.long
def test_deepspeed_is_kept_off_a_macs_gpu(tmp_path):
    (tmp_path / "mine.py").write_text(GET_BATCH)
    assert_clean(seqcheck.check(f"{tmp_path}/mine.py:target", max_examples=1))


def test_the_slurm_job_gives_each_nodes_command_its_cpus(tmp_path):
    job = ROOT / "matrix/two-nodes.sbatch"
    (cpus,) = [line.split("=")[1] for line in job.read_text().splitlines() if "H --cpus" in line]
    for name, body in {"srun": 'echo "$@"', "scontrol": "echo one", "openssl": "echo 0"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{os.environ['PATH']}"
    slurm = {"SLURM_JOB_NODELIST": "one,two", "SLURM_CPUS_PER_TASK": cpus, "PATH": path}
    assert run("bash", job, env=slurm).stdout.startswith(f"--cpus-per-task={cpus} bash")
    assert int(cpus) >= 16  # Each of 8 ranks has a fork server beside it.


@pytest.mark.long
def test_the_oldest_declared_dependencies_work(tmp_path):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [each for each in declared if not each.startswith("torch")]
    wanted.append("pyarrow>=15")  # The newest pyarrow does not import with the oldest NumPy.
    uv = (sys.executable, "-m", "uv", "pip", "install", "--resolution=lowest-direct")
    run(*uv, f"--python={sys.executable}", f"--target={tmp_path}/old", *wanted, check=True)
    Path(tmp_path, "mine.py").write_text(COLLATOR)
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}/old:{ROOT}", "SEQCHECK_CACHE": "cache"}
    for words, code in [
        ("check reference --max-examples=20 --json=r.json", 0),
        ("report r.json --html=r.html", 0),
        ("check mine.py:collate --with=requests==2.31.0 --max-examples=2", 1),
        (f"matrix {ROOT}/matrix/gpu.toml --list", 0),
    ]:
        done = run(sys.executable, "-m", "seqcheck", *words.split(), cwd=tmp_path, env=variables)
        assert done.returncode == code, done.stdout + done.stderr
