"""The matrix runner, beside one torchrun launch for each cell."""

import subprocess
import sys
import time

CELL = """
[[cell]]
name = "cell-{seed:02}"
target = "reference"
layout = "{axis}=2"
launcher = "torchrun"
max_examples = 5
seed = {seed}
"""


def test_twenty_cells(benchmark, record, tmp_path):
    file = tmp_path / "matrix.toml"
    axes = ("dp", "tp", "pp", "cp", "sp") * 4
    file.write_text("".join(CELL.format(seed=seed, axis=axis) for seed, axis in enumerate(axes)))

    def matrix(*words):
        command = [sys.executable, "-m", "seqcheck", "matrix", file, "--out", tmp_path, *words]
        subprocess.run(command, check=True, capture_output=True, timeout=900)

    benchmark.pedantic(matrix, rounds=1)
    began = time.perf_counter()
    for seed in range(len(axes)):
        matrix("--only", f"cell-{seed:02}")
    record("a launch a cell", time.perf_counter() - began, benchmark.stats.stats.min, 5)
