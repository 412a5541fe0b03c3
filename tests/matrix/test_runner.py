"""Whatever goes wrong in a matrix: a clear message, no orphan, and no finished cell lost."""

import os
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from matrix_targets import marks
from processes import alive, listening, wait_for
from verdicts import ROOT

from seqcheck import Report
from seqcheck.matrix import definition
from seqcheck.matrix.plan import plan
from seqcheck.matrix.runner import CellRunner
from seqcheck.matrix.store import Store
from seqcheck.processes.hardware import Hardware

TARGETS = f"{ROOT}/tests/support/matrix_targets.py"
AS_LISTS = 'settings.container = "list"'  # Tensor rows would have the worker import torch.
SECRET = {"SEQCHECK_SECRET": "0123456789abcdef"}


def cell(name, layout=None, more="", **settings):
    settings |= {} if layout else {"container": "list"}
    given = ", ".join(
        f"{key} = {value!r}".replace("True", "true")
        for key, value in (settings | {"name": name}).items()
    )
    target = f'"{TARGETS}:ranks"\nlayout = "{layout}"' if layout else f'"{TARGETS}:collate"'
    head = f'[[cell]]\nname = "{name}"\ntarget = {target}\nmax_examples = 1\n'
    return f"{head}settings = {{ {given} }}\n{more}\n"


def write(*cells):
    Path("m.toml").write_text("".join(cells))
    return "m.toml"


def ran():
    """The cells that have run since this was last asked."""
    names = {mark["name"] for mark in marks(".")}
    for path in Path().glob("*.mark"):
        path.unlink()
    return names


def reported():
    """The cells that have a verdict."""
    results = Report.load("seqcheck-results/report.json").results
    return {result.cell for result in results if result.cause != "unfinished"}


@contextmanager
def running(*words, **variables):
    with subprocess.Popen(
        [sys.executable, "-m", "seqcheck", "matrix", *map(str, words)],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        # A shell's background job ignores SIGINT, and its children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.long
@pytest.mark.parametrize(
    ("how", "code", "launcher"), [(signal.SIGINT, 130, "fork"), (signal.SIGKILL, -9, "torchrun")]
)
def test_an_ended_run_leaves_no_orphan_and_is_resumed(cli, how, code, launcher):
    write(cell("first"), cell("second", "tp=2", f'launcher = "{launcher}"', until="go"))
    with running("m.toml") as runner:
        wait_for(lambda: sum(mark["name"] == "second" for mark in marks(".")) == 2)
        # What a rank prints is masked and copied there at intervals.
        log = Path("seqcheck-results/logs/second/rank-1.log")
        wait_for(lambda: "hello" in log.read_text())
        family = [child.pid for child in psutil.Process(runner.pid).children(recursive=True)]
        (scratch,) = {mark["TMPDIR"] for mark in marks(".") if mark["name"] == "second"}
        assert listening(runner.pid) == {"127.0.0.1"}
        runner.send_signal(how)
        said, _ = runner.communicate(timeout=60)
    assert (runner.returncode, "Add --resume" in said) == (code, how == signal.SIGINT)
    waiting = "1 cell" if how == signal.SIGINT else "2 cells"
    assert (
        f"<h1>INCOMPLETE. <span>Unfinished: {waiting}"
        in Path("seqcheck-results/report.html").read_text()
    )
    wait_for(lambda: not any(map(alive, family)), 30)
    assert (ran(), reported(), Path(scratch).exists()) == ({"first", "second"}, {"first"}, False)
    assert "hello from rank 1" in log.read_text()

    write(cell("first"), cell("second"))
    assert cli("matrix", "m.toml", "--resume").exit_code == 0
    assert (ran(), reported()) == ({"second"}, {"first", "second"})


def test_resuming_runs_again_what_changed_or_was_cut_short(cli):
    cli("matrix", write(cell("same"), cell("changed"), cell("damaged")), "--jobs=1")
    ran()
    next(Path("seqcheck-results/cells").glob("damaged*")).write_text('{"schema": 1, "resu')
    write(cell("same"), cell("changed", more="seed = 1"), cell("damaged"))
    done = cli("matrix", "m.toml", "--resume")
    assert (done.exit_code, ran()) == (0, {"changed", "damaged"})
    assert len(list(Path("seqcheck-results/cells").iterdir())) == 3


def test_resuming_notices_a_change_in_a_module_that_the_target_imports(cli):
    Path("helper.py").write_text("from seqcheck.reference import collate_sft")
    Path("mine.py").write_text(
        "import helper\ndef collate(rows):\n    return helper.collate_sft(rows)"
    )
    write('[[cell]]\nname = "c"\ntarget = "mine.py:collate"\nmax_examples = 1\n' + AS_LISTS)
    cli("matrix", "m.toml")
    assert "(kept)" in cli("matrix", "m.toml", "--resume").output
    Path("helper.py").write_text("from seqcheck.reference import collate_sft  # changed")
    assert "(kept)" not in cli("matrix", "m.toml", "--resume").output


@pytest.mark.long
def test_a_killed_rank_a_sleeper_and_a_killed_worker_cost_only_their_cells(cli):
    cells = (cell("killed", "tp=2", dies=True), cell("sleeps", "tp=2", until="never"))
    done = cli("matrix", write(*cells, cell("worker", dies=True), cell("last")), "--deadline=2")
    assert (done.exit_code, "last: as expected" in done.output) == (1, True)
    assert "Rank 1 was killed by SIGKILL" in done.output
    assert "Rank 1 was still running after 2 s" in done.output
    assert re.search(r"matrix_targets.py:\d+ in get_batch", done.output)
    assert "The target's process was killed by SIGKILL" in done.output
    assert not any(alive(mark["pid"]) for mark in marks("."))


def test_a_full_disk_is_named_and_loses_no_finished_cell(cli):
    cli("matrix", write(cell("first"), cell("second"), cell("third")), "--jobs=1")
    ran()
    first, second, third = sorted(Path("seqcheck-results/cells").iterdir())
    before = first.read_text()
    for file in (second, third, Path("seqcheck-results/report.json")):
        file.unlink()
    Path("seqcheck-results/report.json").symlink_to("/dev/full")
    done = cli("matrix", "m.toml", "--resume")
    assert (done.exit_code, "No space left on device" in done.output) == (2, True)
    assert (first.read_text(), "Add --resume" in done.output) == (before, True)
    Path("seqcheck-results/report.json").unlink()
    assert (cli("matrix", "m.toml", "--resume").exit_code, ran()) == (0, {"second", "third"})


def test_a_target_that_finds_the_disk_full_is_not_blamed(cli):
    Path("mine.py").write_text("def collate(rows):\n    open('/dev/full', 'wb', 0).write(b'x')")
    done = cli("check", "mine.py:collate")
    assert (done.exit_code, "The disk is full" in done.output) == (2, True)


@pytest.mark.long
def test_cells_share_one_launch_whatever_ports_are_taken(cli):
    torchrun = 'launcher = "torchrun"'
    other = '[[cell]]\nname = "other"\ntarget = "reference"\nlayout = "cp=2"\nmax_examples = 1\n'
    write(
        cell("a", "tp=2", torchrun),
        cell("between"),
        f"{other}{torchrun}\n",
        cell("b", "tp=2", torchrun),
    )
    with ExitStack() as held:
        for port in (29400, 29500):  # torchrun's and Accelerate's defaults
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
        done = cli("matrix", "m.toml")
    assert done.exit_code == 0, done.output
    on_ranks = [mark for mark in marks(".") if mark["name"] in "ab"]
    assert len(on_ranks) == 4 and len({mark["TMPDIR"] for mark in on_ranks}) == 1
    assert all(mark["TORCHELASTIC_RUN_ID"] for mark in on_ranks)


@pytest.mark.long
def test_small_cells_run_side_by_side_on_gpus_of_their_own(cli):
    """The GPUs are only names here, and the ranks run on the CPU."""
    hardware = Hardware("cpu", ("g0", "g1", "g2", "g3"))
    write(cell("a", "tp=2", until="go"), cell("whole", "tp=4"), cell("b", "tp=2", until="go"))
    cells = plan(definition.load(Path("m.toml")), hardware)

    def let_go_once_both_run():
        if {mark["name"] for mark in marks(".")} == {"a", "b"}:
            Path("go").touch()

    with ThreadPoolExecutor() as pool:
        pool.submit(wait_for, lambda: let_go_once_both_run() or Path("go").exists(), 60)
        runner = CellRunner(
            hardware=hardware, store=Store(Path("out"), cells, "cpu"), progress=print, jobs=4
        )
        outcomes = list(runner.run(cells))
    assert [outcome.unexpected for outcome in outcomes] == [[], [], []]
    given = {mark["name"]: mark["CUDA_VISIBLE_DEVICES"] for mark in marks(".")}
    assert given == {"a": "g0,g1", "b": "g2,g3", "whole": "g0,g1,g2,g3"}


def on_node(number, port):
    return ("m.toml", "--nnodes=2", f"--node-rank={number}", f"--rdzv-endpoint=127.0.0.1:{port}")


@pytest.mark.long
def test_two_nodes_run_one_world(cli):
    write(cell("spread", "tp=2", 'launcher = "torchrun"\npasses = ["replicas-agree"]', until="go"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with running(*on_node(0, port), **SECRET) as first:
        with running(*on_node(1, port), SEQCHECK_SECRET="not the right secret") as stranger:
            assert "does not share this SEQCHECK_SECRET" in stranger.communicate(timeout=60)[0]
        with running(*on_node(1, port), **SECRET) as second:
            wait_for(lambda: len(marks(".")) == 2)
            under_second = {child.pid for child in psutil.Process(second.pid).children(True)}
            assert listening(first.pid, second.pid) == {"127.0.0.1"}
            Path("go").touch()
            said = [node.communicate(timeout=120)[0] for node in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), said
    assert sorted((m["LOCAL_RANK"], m["pid"] in under_second) for m in marks(".")) == [
        ("0", False),
        ("0", True),
    ]


def test_a_taken_endpoint_and_a_missing_secret_are_named(cli, monkeypatch):
    write(cell("any"))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = on_node(0, taken.getsockname()[1])
        assert "Set SEQCHECK_SECRET" in cli("matrix", *words).output
        monkeypatch.setenv("SEQCHECK_SECRET", SECRET["SEQCHECK_SECRET"])
        done = cli("matrix", *words)
    assert (done.exit_code, "Address already in use" in done.output) == (2, True)
