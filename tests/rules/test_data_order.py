"""Each loader rule passes a correct loader, and catches a broken twin of it."""

import numpy as np
import pytest

from seqcheck import Case, Example, Layout, Policy
from seqcheck.core.observation import LoaderPass, LoaderRun, Observation
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.trace.run import Run

RULES = [rule for rule in all_rules() if rule.group == "loader" and rule.reads]
RANKS, BATCH = 2, 2


def drawn(mistake, tail, size, rank, *, seed=0, epoch=0, rerun=False, skipped=None):
    keys = {
        "own shuffle": (seed, epoch, rank),
        "no epoch": (seed,),
        "no seed": (epoch,),
        "unseeded": (seed, epoch, rerun),
        "resumes in epoch 0": (seed, 0 if skipped else epoch),
    }
    order = np.random.default_rng(keys.get(mistake, (seed, epoch))).permutation(size).tolist()
    step = RANKS * BATCH
    if tail == "repeat":
        order = (order * 2 * step)[: size + -size % step + step * (mistake == "extra step")]
    elif tail == "drop":
        order = order[: size - size % step]
    mine = order[rank::RANKS]
    mine = mine[rank::RANKS] if mistake == "shards twice" else mine
    batches = tuple(tuple(mine[i : i + BATCH]) for i in range(0, len(mine), BATCH))
    batches = batches[:1] + batches if mistake == "skips nothing" and skipped else batches
    batches = () if mistake == "exhausted" and epoch else batches[skipped:]
    promised = len(batches) + (mistake == "length")
    return LoaderPass(
        batches=batches, promised=promised, seed=seed, epoch=epoch, rerun=rerun, skipped=skipped
    )


def verdicts(mistake, tail="repeat", size=13, declared=None):
    passes = [{"epoch": epoch} for epoch in range(3)]
    passes += [
        {"epoch": e, **more}
        for more in ({"rerun": True}, {"seed": 1}, {"skipped": 1})
        for e in (0, 1)
    ]
    seen = [
        Observation(
            policy=Policy(dp_tail=declared or tail),
            loading=LoaderRun(
                passes=[drawn(mistake, tail, size, rank, **which) for which in passes],
                step_size=RANKS * BATCH,
                shuffles=True,
            ),
        )
        for rank in range(RANKS)
    ]
    case = Case(examples=(Example(completion=1, copies=size),), layout=Layout(dp=RANKS))
    return {rule: {v.cause for v in found} for rule, found in judge(Run(case, seen), RULES).items()}


@pytest.mark.parametrize("tail", ["exact", "repeat", "drop"])
def test_a_correct_loader_passes_at_every_size(tail):
    for size in range(1, 20):
        assert verdicts(None, tail, size) == {rule.id: set() for rule in RULES}


@pytest.mark.parametrize(
    ("mistake", "rule", "cause"),
    [
        ("own shuffle", "dp-partition", "lost"),
        ("shards twice", "dp-partition", "lost"),
        ("extra step", "dp-partition", "repeated"),
        ("exhausted", "epoch-complete", "lost"),
        ("length", "epoch-complete", "length"),
        ("no epoch", "order-follows-seed", "same every epoch"),
        ("no seed", "order-follows-seed", "seed ignored"),
        ("unseeded", "order-follows-seed", "not repeated"),
        ("resumes in epoch 0", "resume-is-suffix", "later epoch"),
    ],
)
def test_a_mistake_breaks_its_own_rule_alone(mistake, rule, cause):
    assert {id: found for id, found in verdicts(mistake).items() if found} == {rule: {cause}}


def test_a_fault_in_one_epoch_does_not_hide_another_in_the_next():
    assert verdicts("exhausted", declared="exact")["epoch-complete"] == {"lost"}
    assert verdicts("skips nothing")["resume-is-suffix"] == {"first epoch", "later epoch"}


def test_a_tail_must_be_the_one_that_was_declared():
    assert verdicts(None, "repeat", declared="exact")["dp-partition"] == {"repeated"}
    assert verdicts(None, "drop", declared="exact")["dp-partition"] == {"lost"}
    assert verdicts(None, "exact", declared="repeat")["epoch-complete"] == {"uneven"}
