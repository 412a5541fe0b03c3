"""What a snapshot adds to a run, and how a diff grows."""

import gc
import sys
import time
from pathlib import Path

import numpy as np

import seqcheck
from seqcheck.command import runner
from seqcheck.command.snapshot_file import SnapshotFile
from seqcheck.core.trained import UNNAMED
from seqcheck.trace.trained import Lister, TrainedOnce
from seqcheck.upgrades.diffing import diff

LOOP = [sys.executable, Path(__file__).parents[1] / "examples/run/loop.py", "{model}", "{data}"]


def test_a_snapshot(benchmark, record, tmp_path, monkeypatch):
    """Two runs differ by more than a snapshot takes, so its parts are timed within one run."""
    options = {"snapshot": tmp_path / "loop.toml", "max_examples": 1}
    seqcheck.run(LOOP, update_snapshot=True, **options)
    spent = []

    def timed(function):
        def call(*args):
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        return call

    for owner, name in (
        (runner, "_trained"),
        (SnapshotFile, "__init__"),
        (SnapshotFile, "results"),
    ):
        monkeypatch.setattr(owner, name, timed(getattr(owner, name)))
    assert benchmark.pedantic(seqcheck.run, (LOOP,), options).exit_code == 0
    whole = benchmark.stats.stats.min
    record("the rest of the run", whole - sum(spent), whole, 1 / 1.05)


def stored(path, count, *, is_changed):
    """Every document is changed and moved, so each must be paired by its marks."""
    documents = np.random.default_rng(0).integers(2, 50_000, (count, 60))
    order = np.random.default_rng(int(is_changed)).permutation(count)
    uses = []
    for place, tokens in enumerate(documents[order, is_changed:]):
        labels = np.where(np.arange(len(tokens)) < (1 if is_changed else 20), -100, tokens)
        uses.append(TrainedOnce(UNNAMED, tokens, labels, 1 + place // 16, np.ones(len(tokens))))
    passed = seqcheck.Result(target="job", rule="no-crash", status="passed")
    trained = Lister({1}, str).trained(uses, target="job")
    seqcheck.Report(results=(passed,), trained=(trained,)).save(path)
    return path


def test_a_diff(compare, tmp_path):
    def of(count):
        paths = [stored(tmp_path / f"{count}{new}", count, is_changed=new) for new in (False, True)]
        return lambda: diff(*map(seqcheck.Report.load, paths))

    gc.set_threshold(50_000)  # As the command line does.
    compare(of(5000), rounds=5, **{"500 records": (of(500), 1 / 10)})
