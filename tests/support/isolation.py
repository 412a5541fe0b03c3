"""A collator file that runs given code, for the tests of isolation."""

import textwrap
from pathlib import Path

import psutil
import pytest
from processes import alive

from seqcheck import Report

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
