"""Each benchmark times seqcheck beside a peer in the same run, and reports their ratio."""

import time

import pytest

ratios = []


@pytest.fixture
def compare(benchmark, request):
    """Times `ours`, then each peer, and reports each peer's best time over ours.

    A ratio is reported beside its target, and never fails the run: timings are not tests.
    """

    def run(ours, *, rounds=15, **peers):
        benchmark.pedantic(ours, rounds=rounds, warmup_rounds=1)
        for name, (peer, target) in peers.items():
            best = min(timed(peer) for _ in range(min(rounds, 5)))
            report(request.node.name, name, best, benchmark.stats.stats.min, target)

    return run


@pytest.fixture
def record(request):
    """For figures that are not the wall time of a call."""
    return lambda *figures, **unit: report(request.node.name, *figures, **unit)


def timed(function):
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def report(test, peer, theirs, ours, target, unit="s"):
    """`target` is the least that theirs over ours should be, or None."""
    ratio = theirs / ours
    figure = f"{ratio:.1f}x less than" if ratio >= 1 else f"{1 / ratio:.2f}x that of"
    verdict = "" if target is None else "target met" if ratio >= target else "TARGET MISSED"
    ratios.append(f"{test:<44} {figure:>18} {peer:<18} {ours:.4g} / {theirs:.4g} {unit}  {verdict}")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("seqcheck beside its peers")
    for line in ratios:
        terminalreporter.line(line)
