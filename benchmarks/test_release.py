"""The matrix and the trainers, beside an earlier commit. `make bench-release` runs this file."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
COMMIT = os.environ.get("BASELINE", "ae2b624")


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("earlier")
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, check=True, capture_output=True)
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder


def seconds(source, *words, exits=(0,), **variables):
    """The wall time of a command of the seqcheck in the folder `source`."""
    command = [sys.executable, "-m", "seqcheck", *map(str, words)]
    variables = os.environ | variables | {"PYTHONPATH": str(source)}
    began = time.perf_counter()
    done = subprocess.run(command, cwd=source, env=variables, capture_output=True, timeout=1800)
    assert done.returncode in exits, (done.stdout + done.stderr).decode()
    return time.perf_counter() - began


def beside(benchmark, earlier, measure):
    return measure(earlier), benchmark.pedantic(measure, (ROOT,), rounds=1)


def test_its_matrix(benchmark, record, earlier, tmp_path_factory):
    def cold_then_warm(source):
        folder = tmp_path_factory.mktemp("matrix")
        words = ("matrix", earlier / "seqcheck/matrix/default.toml", "--out", folder / "out")
        caches = {"SEQCHECK_CACHE": folder / "cache", "UV_CACHE_DIR": folder / "uv"}
        return [seconds(source, *words, **caches) for _ in range(2)]

    times = beside(benchmark, earlier, cold_then_warm)
    for cache, theirs, ours in zip(("cold", "warm"), *times, strict=True):
        record(f"{COMMIT}, {cache}", theirs, ours, 2)


@pytest.mark.parametrize(("layout", "examples"), [(None, 150), ("dp=2", 50)])
def test_trainer_case(benchmark, record, earlier, tmp_path, layout, examples):
    """What one more case adds to a search, so that starting up does not count."""
    report = tmp_path / "report.json"
    words = ["check", "trl.sft", "--json", report, "--set", "format=input_ids"]
    words += ["--layout", layout, "--launcher", "torchrun"] if layout else []

    def search(source, examples):
        took = seconds(source, *words, "--max-examples", examples)
        return took, max(result["cases"] for result in json.loads(report.read_text())["results"])

    def per_case(source):
        _, (short, few), (long, many) = (search(source, n) for n in (1, 5, examples))
        return (long - short) / (many - few)

    record(COMMIT, *beside(benchmark, earlier, per_case), 3)


def test_accelerate_parallel(benchmark, record, earlier):
    def search(source):
        """It exits 1, as it finds and shrinks Accelerate's open faults."""
        return seconds(source, "check", "accelerate.parallel", "--layout", "dp=2,tp=2", exits=(1,))

    record(COMMIT, *beside(benchmark, earlier, search), 4)


def test_megatron_on_64_ranks(benchmark, record, earlier):
    words = ("check", "megatron.batch", "--layout", "tp=4,pp=4,cp=4", "--max-examples", 10)

    def search(source):
        return seconds(source, *words, "--with", "megatron-core==0.21.0")

    record(COMMIT, *beside(benchmark, earlier, search), 4)


def test_megatrons_grid(benchmark, record, earlier, tmp_path_factory):
    def grid(source):
        out = tmp_path_factory.mktemp("grid")
        return seconds(source, "matrix", ROOT / "matrix/megatron-grid.toml", "--out", out)

    record(COMMIT, *beside(benchmark, earlier, grid), 2)


@pytest.mark.parametrize(
    "target",
    ["trl.sft", "trl.dpo", "trl.kto", "trl.reward", "transformers.trainer", "accelerate.loader"],
)
def test_default_check(benchmark, record, earlier, target):
    """With its findings shrunk, so it may exit 1."""

    def check(source):
        return seconds(source, "check", target, exits=(0, 1))

    record(COMMIT, *beside(benchmark, earlier, check), 1)
