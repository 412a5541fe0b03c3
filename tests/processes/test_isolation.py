"""Nothing that a target does to its threads or its process changes the verdict."""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from isolation import QUICK, causes, cell, left_running, write
from isolation import no_process_outlives_the_check as no_process_outlives_the_check
from processes import alive, wait_for
from verdicts import finding

import seqcheck
from seqcheck.reference import collate_sft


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
    monkeypatch.setattr("seqcheck.processes.world.LOG_LIMIT", 0)
    loud = "os.mkdir('printed'); print('x' * (5 << 20), flush=True); time.sleep(0.4)"
    target = write(on_call=f"if not os.path.exists('printed'):\n    {loud}")
    assert cli("check", target, *QUICK).exit_code == 0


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
