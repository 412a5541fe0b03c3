"""Nothing that a target does to its own process changes the verdict, or loses the report."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest
from processes import alive, wait_for
from verdicts import finding, rules

import seqcheck
from seqcheck import Report
from seqcheck.reference import collate_sft

HEADER = """
import atexit, ctypes, os, signal, subprocess, sys, threading, time
from seqcheck.reference import collate_sft

def leave_a_child():
    if (pid := os.fork()) == 0:
        os.setsid()
        time.sleep(600)
        os._exit(0)
    with open("children", "a") as children:
        print(pid, file=children)

def hang_in_c():
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM, signal.SIGINT, signal.SIGTERM})
    ctypes.PyDLL(None).sleep(600)

def swallow_everything():
    while True:
        try:
            time.sleep(600)
        except BaseException:
            pass
"""
QUICK = ("--max-examples=6", "--set=container=list", "--json=report.json")


def write(on_import="", on_call="", file="mine.py"):
    """A collator that is correct, but for these two pieces of code."""
    body = textwrap.indent(f"{on_call}\nreturn collate_sft(rows, return_tensors='np')", "    ")
    Path(file).parent.mkdir(exist_ok=True)
    Path(file).write_text(f"{HEADER}\n{on_import}\ndef collate(rows):\n{body}\n")
    return f"{file}:collate"


def causes():
    results = Report.load("report.json").results
    return {(r.rule, r.cause) for r in results if r.status == "failed"}


def left_running():
    noted = Path("children").read_text().split() if Path("children").exists() else []
    return [pid for pid in map(int, noted) if alive(pid)]


@pytest.fixture(autouse=True)
def no_process_outlives_the_check(cli):
    before = psutil.Process().children(recursive=True)
    yield
    assert left_running() == []
    assert [p for p in psutil.Process().children(recursive=True) if p not in before] == []


@pytest.mark.parametrize(
    ("code", "cause", "says"),
    [
        ("os._exit(0)", "died", "exited with code 0"),
        ("sys.exit(0)", "SystemExit in collate", "SystemExit: 0"),
        ("raise KeyboardInterrupt", "died", "KeyboardInterrupt"),
        ("raise GeneratorExit", "GeneratorExit in collate", "GeneratorExit"),
        ("os.execv('/bin/sh', ['sh', '-c', ':'])", "died", "The target's process"),
        ("os.killpg(0, signal.SIGTERM)", "died", "SIGTERM"),
        ("leave_a_child(); ctypes.string_at(0)", "died", "SIGSEGV"),
        ("hang_in_c()", "hung", "in hang_in_c"),
        ("swallow_everything()", "hung", "in swallow_everything"),
    ],
)
def test_a_call_that_does_not_return_fails(cli, code, cause, says):
    target = write(on_call=f"if len(rows) > 200:\n    {code}")
    deadline = "--deadline=0.5" if cause == "hung" else "--deadline=60"
    done = cli("check", target, *QUICK, deadline)
    assert (done.exit_code, ("no-crash", cause) in causes()) == (1, True), done.output
    assert says in done.output
    assert "tokens-conserved" in rules(Report.load("report.json"), "passed")


def test_a_death_in_the_drivers_first_calls_is_a_failure_and_no_error(cli):
    done = cli("check", write(on_call="os._exit(0)"), *QUICK)
    assert (done.exit_code, causes()) == (1, {("no-crash", "died")})


def test_a_death_in_a_constructor_fails():
    class Collator:
        def __init__(self):
            os._exit(0)

    assert finding(seqcheck.check(Collator, max_examples=2), "no-crash").cause == "died"


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("os._exit(0)", "exited with code 0"),
        ("sys.exit(0)", "SystemExit: 0"),
        ("leave_a_child(); ctypes.string_at(0)", "SIGSEGV"),
        ("swallow_everything()", "still running"),
        ("input()", "EOFError"),
    ],
)
def test_an_import_that_does_not_finish_is_an_error(cli, monkeypatch, code, says):
    if says == "still running":
        monkeypatch.setattr("seqcheck.ranks.clock.LEAST_IMPORT_SECONDS", 0.5)
    done = cli("check", write(on_import=code), "--deadline=0.1")
    assert (done.exit_code, "mine.py does not import" in done.output) == (2, True), done.output
    assert says in done.output


@pytest.mark.parametrize(
    "code",
    [
        "os.chdir('/')",
        "os.write(1, b'\\xffnoise'); sys.stderr.buffer.write(b'\\xffnoise')",
        "sys.stdout.close(); sys.stderr = None",
        "os.dup2(os.open(os.devnull, os.O_RDONLY), 1)",
        "assert sys.stdin.read() == ''",
        "os.environ.clear()",
        "import inspect; sys.setrecursionlimit(len(inspect.stack(0)) + 60)",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)",
        "atexit.register(os._exit, 1)",
        "os.path.exists('children') or leave_a_child()",
    ],
)
def test_a_correct_target_passes_whatever_it_does_to_its_process(cli, code):
    before = (os.getcwd(), dict(os.environ), sys.getrecursionlimit())
    done = cli("check", write(on_import=code, on_call=code), *QUICK)
    assert (done.exit_code, causes(), "noise" in done.output) == (0, set(), False), done.output
    assert (os.getcwd(), dict(os.environ), sys.getrecursionlimit()) == before


def test_a_forked_copy_of_the_target_does_not_answer_for_it(cli):
    target = write(on_call="if os.fork() == 0:\n    rows = rows[:1]\nelse:\n    os.wait()")
    assert cli("check", target, *QUICK).exit_code == 0


def test_a_thread_that_was_started_on_import_still_runs(cli):
    pool = "from concurrent.futures import ThreadPoolExecutor as P\npool = P(1)\npool.submit(int)"
    target = write(on_import=pool, on_call="pool.submit(int).result()")
    assert cli("check", target, *QUICK, "--deadline=5").exit_code == 0


def test_two_targets_each_get_their_own_module_of_one_name(cli):
    for folder, kept in (("right", None), ("wrong", 1)):
        write("from limits import KEPT", "rows = rows[:KEPT]", f"{folder}/mine.py")
        Path(folder, "limits.py").write_text(f"KEPT = {kept}")
    for order in (("right", "wrong"), ("wrong", "right")):
        cli("check", *(f"{folder}/mine.py:collate" for folder in order), *QUICK)
        assert {r.target for r in Report.load("report.json").failures} == {"wrong/mine.py:collate"}


def test_a_deadline_does_not_count_imports(cli):
    Path("heavy.py").write_text("import time; time.sleep(1.5)")
    assert cli("check", write(on_call="import heavy"), *QUICK, "--deadline=1").exit_code == 0


def test_a_slow_case_shows_progress(cli, monkeypatch):
    monkeypatch.setattr("seqcheck.ranks.clock.FIRST_NOTICE_SECONDS", 0.2)
    target = write(
        on_call="if not os.path.exists('slept'):\n    time.sleep(0.6); os.mkdir('slept')"
    )
    done = cli("check", target, *QUICK)
    assert (done.exit_code, f"still waiting for a case of {target}" in done.output) == (0, True)


def test_a_closure_runs_elsewhere_and_has_no_launcher():
    here = os.getpid()
    report = seqcheck.check(lambda rows: os.getpid() != here and collate_sft(rows), max_examples=6)
    assert (report.exit_code, {(r.launcher, r.backend) for r in report.results}) == (
        0,
        {(None, None)},
    )


def test_threads_that_torch_has_used_here_do_not_hang_the_target():
    import torch

    def use_threads():
        torch.set_num_threads(2)
        torch.ones(1 << 17).exp().sum()

    threads = torch.get_num_threads()
    try:
        use_threads()
        report = seqcheck.check(
            lambda rows: use_threads() or collate_sft(rows), max_examples=2, deadline=10
        )
    finally:
        torch.set_num_threads(threads)
    assert report.exit_code == 0


def test_a_target_without_torch_does_not_import_it():
    target = write(on_call="assert 'torch' not in sys.modules")
    code = (
        f"import sys, seqcheck; seqcheck.check({target!r}, max_examples=30).raise_for_failures(); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize(("how", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_ended_check_leaves_no_process(how, code):
    target = write(on_call="leave_a_child(); swallow_everything()")
    with subprocess.Popen(
        [sys.executable, "-m", "seqcheck", "check", target],
        env=os.environ | {"TMPDIR": os.getcwd()},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as controller:
        try:
            wait_for(left_running)
            family = psutil.Process(controller.pid).children(recursive=True)
        finally:
            controller.send_signal(how)
        assert controller.wait(60) == code
    wait_for(lambda: not any(alive(process.pid) for process in family), 30)


@pytest.mark.parametrize("where", ["on_import", "on_call"])
def test_resuming_notices_an_edit_to_an_imported_module(cli, where):
    code = {"on_import": "", "on_call": ""} | {where: "import outer"}
    call = "open('ran', 'w').close(); rows = rows[:outer.inner.KEPT]"
    target = write(code["on_import"], f"{code['on_call']}\n{call}")
    Path("outer.py").write_text("import inner")
    Path("inner.py").write_text("KEPT = None")
    Path("m.toml").write_text(f'[[cell]]\nname = "mine"\ntarget = "{target}"\nmax_examples = 4\n')
    assert cli("matrix", "m.toml").exit_code == 0
    Path("ran").unlink()
    assert (cli("matrix", "m.toml", "--resume").exit_code, Path("ran").exists()) == (0, False)
    Path("inner.py").write_text("KEPT = 1")
    assert cli("matrix", "m.toml", "--resume").exit_code == 1
