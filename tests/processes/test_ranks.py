"""Real ranks: the collective checker, the ranks rules, and what happens when a rank goes wrong."""

import os
import signal
import subprocess
import sys

import pytest
from processes import alive, listening, wait_for
from verdicts import ROOT, assert_clean, finding, rules

import seqcheck
from seqcheck import Layout, Report
from seqcheck.search.check import Request, check_in
from seqcheck.search.replay import replay_each
from seqcheck.search.session import GivenTarget, Session

PLANTED = f"{ROOT}/tests/support/rank_targets.py:target"


@pytest.fixture(scope="module")
def planted():
    """All the mistakes share one fork server."""
    with Session() as session:

        def check(mistake, layout="tp=2", deadline=60, max_examples=2):
            session.deadline = deadline
            settings = {"mistake": mistake} | ({} if max_examples > 2 else {"packed": False})
            request = Request(
                settings=settings, layouts=[Layout.parse(layout)], max_examples=max_examples
            )
            return Report(results=tuple(check_in(session, GivenTarget(PLANTED), request)))

        yield check


@pytest.mark.parametrize(
    ("mistake", "cause", "says"),
    [
        ("skipped", "shape", "rank 0: broadcast(float32[4], root=0)"),
        ("extra", "shape", "rank 1: broadcast(float32[4], root=0)"),
        ("larger", "shape", "rank 1: broadcast(float32[5]"),
        ("smaller", "shape", "rank 1: broadcast(float32[3]"),
        ("transposed_shape", "shape", "float32[2, 3]"),
        ("dtype", "dtype", "rank 1: broadcast(int32[4]"),
        ("source", "source", "root=1"),
        ("operation", "operation", "rank 1: all_reduce"),
        ("reduction", "reduction", "op=MAX"),
        ("strided", "not contiguous", "strides=(2,)"),
        ("group_order", "unmet", "rank 1: all_reduce"),
        ("gather_size", "shape", "sends float32[5]"),
        ("splits", "shape", "all_to_all_single"),
        ("both_receive", "unmet", "rank 1: recv"),
        ("send_size", "shape", "rank 0: send(float32[4], peer=1)"),
        ("never_waited", "operation", "rank 1: all_reduce"),
    ],
)
def test_a_mismatch_is_named_with_its_source_line(planted, mistake, cause, says):
    found = finding(planted(mistake), "collectives-match")
    assert (found.status, found.cause) == ("failed", cause)
    assert says in found.message
    assert "rank_targets.py:" in found.message


def test_correct_asynchronous_code_passes(planted):
    report = planted("asynchronous", max_examples=20)
    assert_clean(report)
    assert "collectives-match" in rules(report, "passed")


@pytest.mark.parametrize(
    ("mistake", "layout", "rule", "says"),
    [
        ("order", "tp=2", "replicas-agree", "hold different tokens"),
        ("same_shard", "cp=2", "shards-reassemble", "is in no shard"),
        ("own_positions", "cp=2", "positions-correct", "is not at position"),
        ("whole_sequence", "cp=2", "layout-matches-metadata", "A per_document cut gives rank"),
        ("bare_middle", "pp=3", "stage-fields", "Rank 1, a middle stage, has no cu_seqlens"),
    ],
)
def test_each_ranks_rule_catches_a_broken_reference(planted, mistake, layout, rule, says):
    assert rule in rules(planted(None, layout, max_examples=12), "passed")
    assert says in finding(planted(mistake, layout, max_examples=12), rule).message


@pytest.mark.parametrize(
    ("mistake", "deadline", "says"),
    [
        ("raises", 60, "On rank 1, KeyError: 'planted'"),
        ("dies", 60, "Rank 1 was killed by SIGKILL"),
        ("sleeps", 1, "Rank 1 was still running after 1 s"),
        ("floods", 60, "Rank 1 printed more than 64 MB"),
    ],
)
def test_the_rank_at_fault_is_named_and_the_next_check_runs(planted, mistake, deadline, says):
    found = finding(planted(mistake, deadline=deadline), "no-crash")
    assert says in found.message
    assert mistake != "sleeps" or "in _talk" in found.message
    assert_clean(planted(None))


def test_a_failure_is_shrunk_to_the_fewest_ranks(planted):
    found = finding(planted("own_positions", "dp=2,cp=3"), "positions-correct")
    assert (found.layout, found.witness.layout) == (Layout(dp=2, cp=3), Layout(cp=2))


def test_a_known_finding_is_matched_on_the_layout_that_was_asked_for(cli):
    check = (
        "check",
        f"{ROOT}/examples/sharders.py:cut_before_shifting",
        "--kind=sharder",
        "--layout=cp=4",
        "--max-examples=10",
    )
    assert ", on cp=2." in cli(*check, "--json=report.json").output
    cli("accept", "report.json", "--known=known.json", "--reason=why")
    done = cli(*check, "--known=known.json")
    assert (done.exit_code, "1 known" in done.output, "stale" in done.output) == (0, True, False)


def test_a_witness_replays_under_torchrun(planted):
    old = [
        finding(planted("dtype"), "collectives-match"),
        finding(planted("order"), "replicas-agree"),
    ]
    with Session() as session:
        new = replay_each(session, old, target=PLANTED, launcher="torchrun")
        addresses = listening(os.getpid())
    assert [(r.launcher, r.backend, r.message) for r in new] == [
        ("torchrun", "gloo", r.message) for r in old
    ]
    assert addresses <= {"127.0.0.1"}


@pytest.mark.parametrize(
    ("how", "code"),
    [(signal.SIGTERM, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.long)],
)
def test_no_rank_outlives_the_controller(tmp_path, how, code):
    pids = tmp_path / "pids"
    words = ["check", PLANTED, "--layout", "tp=2", "--set", "mistake=sleeps"]
    variables = os.environ | {"RANK_PIDS": str(pids), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-m", "seqcheck", *words], env=variables) as controller:
        try:
            wait_for(lambda: pids.exists() and len(pids.read_text().split()) == 4)
        finally:
            controller.send_signal(how)
        assert controller.wait(60) == code
    wait_for(lambda: not any(alive(int(pid)) for pid in pids.read_text().split()), 30)


def test_the_get_batch_example_passes():
    report = seqcheck.check(f"{ROOT}/examples/get_batch.py:target", max_examples=10)
    assert_clean(report)
    assert rules(report, "passed") >= {"shards-reassemble", "stage-fields", "collectives-match"}


def test_a_sharder_that_shifts_first_passes_at_every_world_size():
    report = seqcheck.check(f"{ROOT}/examples/sharders.py:zigzag", kind="sharder", max_examples=30)
    assert_clean(report)
    assert [r.layout.cp for r in report.results if r.rule == "shards-reassemble"] == [1, 2, 3, 4]


def test_a_sharder_that_cuts_first_is_shown_rank_by_rank(cli):
    target = f"{ROOT}/examples/sharders.py:cut_before_shifting"
    done = cli("check", target, "--kind", "sharder", "--layout", "cp=2", "--max-examples", 20)
    assert done.exit_code == 1
    assert (
        """
  batch        a0   a1   pad  pad
    predicts   a1   -    -    -
               ^
  rank 0       a0   pad
    predicts   -    -
               ^
  rank 1       a1   pad
    predicts   -    -
"""
        in done.output
    )


def test_a_sharder_that_rolls_its_labels_adds_a_target():
    def sharder(batch, rank, world_size):
        batch["shift_labels"] = batch.pop("labels").roll(-1, dims=1)
        return {key: value.chunk(world_size, dim=1)[rank] for key, value in batch.items()}

    report = seqcheck.check(sharder, kind="sharder", layouts=["sp=2"], max_examples=20)
    assert finding(report, "shards-reassemble").trigger == {"first_label_live": True}


def test_a_sharder_that_drops_positions_counts_from_zero():
    def sharder(batch, rank, world_size):
        shard = seqcheck.reference.shard(batch, Layout(sp=world_size), rank)
        return {key: value for key, value in shard.items() if key != "position_ids"}

    report = seqcheck.check(sharder, kind="sharder", layouts=["sp=2"], max_examples=20)
    assert rules(report, "failed") == {"positions-correct"}
    assert "each counts from 0" in finding(report, "positions-correct").message
