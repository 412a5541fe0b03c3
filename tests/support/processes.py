"""Watching processes that a test has started."""

import time

import psutil


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def listening(*pids):
    """The addresses that these processes' descendants listen on."""
    family = [child for pid in pids for child in psutil.Process(pid).children(recursive=True)]
    return {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"}
