"""Nothing that a target does to its own process changes the verdict, or loses the report."""

import importlib
import os
import queue
import signal
import subprocess
import sys
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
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


def cell(target):
    Path("m.toml").write_text(f'[[cell]]\nname = "mine"\ntarget = "{target}"\nmax_examples = 6\n')
    return "m.toml"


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
    target = write(on_call=f"if len(rows) == 3:\n    {code}")
    deadline = "--deadline=0.5" if cause == "hung" else "--deadline=60"
    done = cli("check", target, *QUICK, deadline)
    assert (done.exit_code, causes()) == (1, {("no-crash", cause)}), done.output
    assert says in done.output
    assert "tokens-conserved" in rules(Report.load("report.json"), "passed")


@pytest.mark.long
@pytest.mark.parametrize(("when", "rule"), [("len(rows) == 3", "no-crash"), ("calls", "pure")])
def test_a_death_after_other_calls_is_blamed_on_them_only_if_it_needs_them(when, rule):
    def make():
        calls = []

        def collate(rows):
            if eval(when, {"rows": rows, "calls": calls}):
                os._exit(0)
            calls.append(rows)
            return collate_sft(rows)

        return collate

    report = seqcheck.check(make, max_examples=20, settings={"container": "list"})
    assert rules(report, "failed") == {rule}


def test_a_death_in_the_drivers_first_calls_is_a_failure_and_no_error(cli):
    done = cli("check", write(on_call="os._exit(0)"), *QUICK)
    assert (done.exit_code, causes()) == (1, {("no-crash", "died")})


@pytest.mark.parametrize(
    ("code", "cause"),
    [("os._exit(0)", "died"), ("hang_in_c()", "hung"), ("1 / 0", "ZeroDivisionError in collate")],
)
def test_a_crash_in_the_very_first_call_alone_is_not_swallowed(cli, code, cause):
    target = write(on_call=f"if not os.path.exists('called'):\n    os.mkdir('called'); {code}")
    done = cli("check", target, *QUICK, "--deadline=0.5" if cause == "hung" else "--deadline=60")
    assert (done.exit_code, causes()) == (1, {("no-crash", cause)}), done.output
    assert cause == "hung" or finding(Report.load("report.json"), "no-crash").flaky


def test_first_calls_on_input_that_was_ruled_out_are_not_blamed():
    def needs_its_end_token(rows, eos_token_id):
        assert all(row["input_ids"][-1] == eos_token_id for row in rows if len(row["input_ids"]))
        return collate_sft(rows)

    def has_two_limits(rows, max_length):
        assert max_length in (64, 9)
        return collate_sft(rows, max_length=max_length)

    quick = {"max_examples": 4, "settings": {"container": "list"}}
    assert seqcheck.check(needs_its_end_token, **quick).exit_code == 0
    quick["settings"] |= {"max_length": 9}
    assert seqcheck.check(has_two_limits, **quick).exit_code == 0


@pytest.mark.parametrize(("code", "cause"), [("os._exit(0)", "died"), ("hang_in_c()", "hung")])
def test_a_replay_is_isolated_too(cli, code, cause):
    target = write(on_call="rows = rows[:1]")
    assert cli("check", target, *QUICK).exit_code == 1
    write(on_call=f"if len(rows) > 1 and len(rows[0]['labels']) < 3:\n    {code}")
    done = cli("replay", "report.json", "--target", target, "--deadline=0.5", "--json=again.json")
    assert done.exit_code == 1, done.output
    assert {r.status for r in Report.load("again.json").results} == {"failed"}


@pytest.mark.long
def test_the_pytest_helper_survives_a_target_that_exits():
    mark = seqcheck.parametrize(
        lambda rows: os._exit(0) if len(rows) == 3 else collate_sft(rows),
        max_examples=6,
        settings={"container": "list"},
    )
    tests = {param.id.rpartition("<lambda>-")[2]: param.values[0] for param in mark.args[1]}
    tests["tokens-conserved"]()
    with pytest.raises(pytest.fail.Exception, match="exited with code 0"):
        tests["no-crash"]()


@pytest.mark.long
def test_a_death_in_a_constructor_fails():
    class Collator:
        def __init__(self):
            os._exit(0)

    assert (
        finding(
            seqcheck.check(Collator, max_examples=2, settings={"container": "list"}), "no-crash"
        ).cause
        == "died"
    )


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
        monkeypatch.setattr("seqcheck.ranks.waiting.LEAST_IMPORT_SECONDS", 0.5)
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
        "import argparse; argparse.ArgumentParser().parse_args()",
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


def test_a_collator_may_print_any_amount(cli, monkeypatch):
    monkeypatch.setattr("seqcheck.ranks.world.LOG_LIMIT", 0)
    loud = "os.mkdir('printed'); print('x' * (5 << 20), flush=True); time.sleep(0.4)"
    target = write(on_call=f"if not os.path.exists('printed'):\n    {loud}")
    assert cli("check", target, *QUICK).exit_code == 0


def test_an_option_may_be_an_enum_that_only_the_target_has(cli):
    side = "import enum, seqcheck\nSide = enum.StrEnum('Side', ['left', 'right'])"
    write(side, "assert isinstance(side, Side); rows = rows[: 1 if side is Side.right else None]")
    source = Path("mine.py").read_text().replace("collate(rows)", "collate(rows, side)")
    Path("mine.py").write_text(f"{source}t = seqcheck.Target(collate, options={{'side': [*Side]}})")
    assert cli("check", "mine.py:t", *QUICK).exit_code == 1
    assert [r.trigger for r in Report.load("report.json").failures] == [{"side": "right"}]


@pytest.mark.long
def test_a_forked_copy_of_the_target_does_not_answer_for_it(cli):
    target = write(on_call="if os.fork() == 0:\n    rows = rows[:1]\nelse:\n    os.wait()")
    assert cli("check", target, *QUICK).exit_code == 0


def test_a_thread_that_was_started_on_import_still_runs(cli):
    pool = (
        "import concurrent.futures as f\npool = f.ThreadPoolExecutor(1)\npool.submit(int).result()"
    )
    target = write(on_import=pool, on_call="pool.submit(int).result()")
    assert cli("check", target, *QUICK, "--deadline=5").exit_code == 0


def test_a_closure_over_a_thread_pool_runs_beside_it():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        report = seqcheck.check(
            lambda rows: pool.submit(collate_sft, rows).result(), max_examples=4, deadline=5
        )
    assert report.exit_code == 0


def test_a_hang_says_that_the_callers_threads_were_left_behind():
    asked, answered = queue.Queue(), queue.Queue()
    server = threading.Thread(target=lambda: [answered.put(n) for n in iter(asked.get, None)])

    def collate(rows):
        if len(rows) == 3:
            asked.put(1)
            answered.get()
        return collate_sft(rows)

    quick = {"max_examples": 6, "settings": {"container": "list"}}
    server.start()
    try:
        forked = seqcheck.check(collate, deadline=0.3, **quick)
        assert "isolate=False" in finding(forked, "no-crash").message
        assert seqcheck.check(collate, isolate=False, **quick).exit_code == 0
    finally:
        asked.put(None)
        server.join()


def test_only_a_target_that_is_not_isolated_can_record_its_calls_here():
    calls = []

    def collate(rows):
        calls.append(len(rows))
        sys.stdout.buffer.write(b"noise")
        while len(rows) == 3:
            time.sleep(0.05)
        return collate_sft(rows)

    quick = {"max_examples": 6, "settings": {"container": "list"}, "deadline": 0.3}
    assert (finding(seqcheck.check(collate, **quick), "no-crash").cause, calls) == ("hung", [])
    here = seqcheck.check(collate, isolate=False, **quick)
    assert "still running after 0.3 s" in finding(here, "no-crash").message
    assert 3 in calls


def test_two_targets_each_get_their_own_module_of_one_name(cli):
    for folder, kept in (("right", None), ("wrong", 1)):
        write("from limits import KEPT", "rows = rows[:KEPT]", f"{folder}/mine.py")
        Path(folder, "limits.py").write_text(f"KEPT = {kept}")
    for order in (("right", "wrong"), ("wrong", "right")):
        cli("check", *(f"{folder}/mine.py:collate" for folder in order), *QUICK)
        assert {r.target for r in Report.load("report.json").failures} == {"wrong/mine.py:collate"}


def test_a_module_of_the_callers_does_not_stand_in_for_the_one_beside_the_target(monkeypatch):
    target = write("from limits import KEPT", "rows = rows[:KEPT]", "wrong/mine.py")
    Path("wrong/limits.py").write_text("KEPT = 1")
    Path("limits.py").write_text("KEPT = None")
    Path("wrong/numpy.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(Path.cwd())
    callers = importlib.import_module("limits")
    try:
        assert seqcheck.check(target, max_examples=4, settings={"container": "list"}).exit_code == 1
    finally:
        assert sys.modules.pop("limits") is callers


def test_a_deadline_does_not_count_seqchecks_own_work(cli, monkeypatch):
    rows_of = seqcheck.targets.user.collator.token_rows

    def slowly(source):
        if not os.path.exists("slept"):
            os.mkdir("slept")
            time.sleep(1.5)
        return rows_of(source)

    monkeypatch.setattr("seqcheck.targets.user.collator.token_rows", slowly)
    assert (cli("check", write(), *QUICK, "--deadline=1").exit_code, Path("slept").exists()) == (
        0,
        True,
    )


def test_an_import_that_hangs_in_a_call_still_fails(cli, monkeypatch):
    monkeypatch.setattr("seqcheck.ranks.world.import_limit", lambda _: 0.2)
    Path("stuck.py").write_text("import time; time.sleep(600)")
    done = cli("check", write(on_call="if len(rows) == 3: import stuck"), *QUICK, "--deadline=0.2")
    assert (done.exit_code, causes()) == (1, {("no-crash", "hung")})


def test_a_missing_import_is_blamed_on_the_function_that_asked(cli):
    cli("check", write(on_call="if len(rows) == 3: import absent"), *QUICK)
    assert causes() == {("no-crash", "ModuleNotFoundError in collate")}


def test_a_deadline_does_not_count_imports(cli):
    Path("heavy.py").write_text("import time; time.sleep(1.5)")
    assert cli("check", write(on_call="import heavy"), *QUICK, "--deadline=1").exit_code == 0


def test_a_slow_case_shows_progress(cli, monkeypatch, capsys):
    monkeypatch.setattr("seqcheck.ranks.waiting.FIRST_NOTICE_SECONDS", 0.2)
    target = write(on_call="os.path.exists('slept') or (time.sleep(0.6), os.mkdir('slept'))")
    done = cli("check", target, *QUICK)
    assert (done.exit_code, f"still waiting for a case of {target}" in done.output) == (0, True)
    os.rmdir("slept")
    seqcheck.check(target, max_examples=2, settings={"container": "list"})
    assert f"still waiting for a case of {target}" in capsys.readouterr().err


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


def test_one_seed_gives_the_same_cases_whatever_else_was_imported():
    target = write("import own", "with open('rows', 'a') as seen: print(rows, file=seen)")
    Path("own").mkdir()
    Path("own/__init__.py").touch()
    Path("own/model.py").write_text("SIZES = 77, 311\ndef build():\n    import torch")
    seen = []
    for hash_seed, first in enumerate(("os", "hypothesis, own.model")):
        code = f"import {first}, seqcheck; seqcheck.check({target!r}, max_examples=30, seed=5)"
        variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        subprocess.run([sys.executable, "-c", code], check=True, timeout=120, env=variables)
        seen.append(Path("rows").read_text().splitlines())
        Path("rows").unlink()
    assert len(seen[0]) > 30
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("command", "how", "code"),
    [("check", signal.SIGINT, 130), ("check", signal.SIGKILL, -9), ("matrix", signal.SIGINT, 130)],
)
@pytest.mark.parametrize("where", ["on_import", "on_call"])
def test_an_ended_run_leaves_no_process(where, command, how, code):
    target = write(**{where: "leave_a_child(); swallow_everything()"})
    with subprocess.Popen(
        [sys.executable, "-m", "seqcheck", command, target if command == "check" else cell(target)],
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


@pytest.mark.parametrize(
    ("on_import", "on_call", "before", "after"),
    [
        ("import outer", "rows = rows[: outer.inner.KEPT]", "KEPT = None", "KEPT = 1"),
        ("", "import outer; rows = rows[: outer.inner.KEPT]", "KEPT = None", "KEPT = 1"),
        (
            "import runpy",
            "rows = rows[: runpy.run_path('inner.py')['KEPT']]",
            "KEPT = None",
            "KEPT = 1",
        ),
        ("", "if len(rows) == 1: import inner", "import os; os._exit(0)", ""),
        ("", "if len(rows) == 1: import inner", "not Python at all", ""),
    ],
)
def test_resuming_notices_an_edit_to_an_imported_module(cli, on_import, on_call, before, after):
    matrix = cell(write(on_import, f"open('ran', 'w').close()\n{on_call}"))
    Path("outer.py").write_text("import inner")
    Path("inner.py").write_text(before)
    first = cli("matrix", matrix).exit_code
    Path("ran").unlink()
    assert (cli("matrix", matrix, "--resume").exit_code, Path("ran").exists()) == (first, False)
    Path("inner.py").write_text(after)
    assert (first, cli("matrix", matrix, "--resume").exit_code) == ((0, 1) if after else (1, 0))
