"""Cases that run side by side give what they give in turn, and a bad one holds nothing up."""

import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from isolation import no_process_outlives_the_check as no_process_outlives_the_check
from isolation import write

from seqcheck import Case, Example
from seqcheck.processes.hardware import cores_for_cases
from seqcheck.processes.lanes import Lanes
from seqcheck.search.check import check_in
from seqcheck.search.searching import Request
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets.driver import Job


def of_rows(count):
    return Case(examples=(Example(completion=2),) * count)


@contextmanager
def two_lanes(on_call):
    target = GivenTarget(write(on_call=on_call))
    job = Job(target=target.name, settings={"container": "list"})
    with Session() as session, session._launch(target, job, forked=False) as launch:
        lanes = Lanes(launch, job, 600, print, cores=2)
        yield lanes
        lanes.close_lanes()


def until_there(*names):
    end = time.monotonic() + 60
    while not all(Path(name).exists() for name in names):
        assert time.monotonic() < end
        time.sleep(0.02)


def test_a_death_in_one_lane_is_its_cases_alone():
    on_call = "open(f'began {len(rows)}', 'w').close()\nif len(rows) == 21:\n    os._exit(3)"
    cases = [of_rows(count) for count in (20, 21, 22, 23)]
    with two_lanes(on_call) as lanes:
        lanes.expect(cases)
        until_there("began 20", "began 21", "began 22", "began 23")
        seen = [lanes.run(case)[0] for case in cases]
    assert [each.crash and each.crash.cause for each in seen] == [None, "died", None, None]
    rows = [len(each.collated[0].arrays["input_ids"]) for each in seen if not each.crash]
    assert rows == [20, 22, 23]


def test_lanes_that_hang_keep_neither_another_case_nor_the_end_waiting():
    on_call = "if len(rows) > 20:\n    open(f'began {len(rows)}', 'w').close()\n    hang_in_c()"
    with two_lanes(on_call) as lanes:
        lanes.expect([of_rows(21), of_rows(22), of_rows(20)])
        until_there("began 21", "began 22")
        assert lanes.run(of_rows(20))[0].crash is None


@pytest.mark.parametrize(("limit", "cases"), [("1", 1), ("", 3), ("8", 3), ("4,2", 3)])
def test_a_limit_on_threads_limits_the_cases_too(monkeypatch, limit, cases):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1, 2}, raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert cores_for_cases() == cases


@pytest.mark.long
def test_a_trainers_results_do_not_depend_on_the_cores():
    def results(cores):
        with Session(cores=cores) as session:
            return check_in(session, GivenTarget("trl.dpo"), Request(max_examples=40))

    alone = results(1)
    assert any(result.status == "failed" for result in alone)
    assert results(3) == alone
