"""A case of megatron.train, beside the bare training step on the same ranks."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

from seqcheck import Case, Example, Layout
from seqcheck.environments.building import environment
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import rules_for
from seqcheck.search.session import GivenTarget, Session
from seqcheck.targets.driver import Job
from seqcheck.targets.recipe import DRY_RUN
from seqcheck.trace.run import Run

PINS, ROUNDS = ("megatron-core==0.21.0",), 15


def test_case(benchmark, record):
    job = Job(target="megatron.train", layout=Layout(tp=2, pp=2, cp=2), pins=PINS)
    examples = tuple(Example(prompt=n % 3, completion=n) for n in range(1, 7))
    case = Case(examples=examples, layout=job.layout, options={"mode": "sft", "micro_batches": 3})
    target = GivenTarget(job.target)
    with Session() as session, session.runner(job) as ranks:
        rules = rules_for(ranks.spec)
        verdicts = benchmark.pedantic(
            lambda: judge(Run(case, ranks.run(case)), rules), rounds=ROUNDS, warmup_rounds=1
        )
        recipe = ranks.run(case.with_options({DRY_RUN: True}))[0].planned
    assert verdicts["gradient-matches"] == []
    bare = subprocess.run(
        [sys.executable, Path(__file__).with_name("megatron_steps.py")],
        input=pickle.dumps((recipe, job.layout.world_size, ROUNDS)),
        env=os.environ | environment(PINS, target.libraries(job.layout), print).variables(),
        stdout=subprocess.PIPE,
        check=True,
        timeout=300,
    )
    record("the bare step", float(bare.stdout.split()[-1]), benchmark.stats.stats.min, 1 / 1.5)
