"""Starting ranks, checking their collectives, their memory, and the reference's CP split."""

import os
import resource
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from seqcheck import Case, Example, Layout, reference
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.search.session import Session
from seqcheck.targets.driver import Job
from seqcheck.trace.run import Run

BROADCASTS = f"{Path(__file__).with_name('broadcasts.py')}:target"


@contextmanager
def world(target, layout, **settings):
    job = Job(target=target, layout=layout, settings=settings, launcher="fork")
    with Session() as session, session.runner(job) as ranks:
        yield ranks


def case(layout):
    return Case(examples=(Example(completion=24), Example(completion=9)), layout=layout)


def cpu_by_thread():
    """CPU seconds of this process tree, from the scheduler: ticks are too coarse to time a fork."""
    tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
    threads = (path for p in tree for path in Path(f"/proc/{p.pid}/task").glob("*/schedstat"))
    return {path: int(path.read_text().split()[0]) / 1e9 for path in threads}


def test_start_8_ranks(benchmark, record, tmp_path):
    """CPU time until all eight have joined one gloo group."""
    script = tmp_path / "join.py"
    script.write_text(
        "import os, torch.distributed as d\n"
        f"d.init_process_group('gloo', 'file://{tmp_path}/store', rank=int(os.environ['RANK']), "
        "world_size=8)\n"
        "d.barrier()"
    )
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    rendezvous = (
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={tmp_path}/rdzv",
    )
    subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=8", *rendezvous, script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        check=True,
        timeout=600,
    )
    torchrun = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    costs = []
    with world("reference", Layout(cp=8)) as ranks:

        def start():
            before = cpu_by_thread()
            ranks.start()
            costs.append(sum(now - before.get(path, 0) for path, now in cpu_by_thread().items()))

        benchmark.pedantic(start, setup=lambda: ranks.stop() and None, rounds=7)
    record("torchrun", torchrun, min(costs), 50, unit="CPU s")


def test_collective_checker(compare):
    """A case of five broadcasts and a CP split on 8 ranks, with and without the checker."""
    layout = Layout(tp=4, cp=2)
    with world(BROADCASTS, layout) as hooked, world(BROADCASTS, layout) as plain:
        bare = case(layout).with_options({"hooked": False})
        with_hooks, without = hooked.run(case(layout)), plain.run(bare)
        assert (with_hooks[1].collectives, without[1].collectives) == (5, 0)
        assert all(
            a.model_input[0].same_as(b.model_input[0])
            for a, b in zip(with_hooks, without, strict=True)
        )
        compare(
            lambda: [hooked.run(case(layout)) for _ in range(30)],
            rounds=5,
            **{"plain gloo": (lambda: [plain.run(bare) for _ in range(30)], 1 / 1.5)},
        )


def test_memory_of_64_ranks(benchmark, record):
    layout = Layout(tp=4, pp=4, cp=4)
    with world("reference", layout) as ranks:
        seen = benchmark.pedantic(ranks.run, (case(layout),), rounds=5, warmup_rounds=1)
        # The fork server is counted with its ranks, since they share most of its pages.
        pss = sum(p.memory_full_info().pss for p in psutil.Process().children(recursive=True))
    verdicts = judge(Run(case(layout), seen), all_rules())
    assert "shards-reassemble" in verdicts and not any(verdicts.values())
    record("the budget", 1000, pss / 1e6, 1, unit="MB PSS")


def test_shard_and_reassemble(compare):
    layout, tokens = Layout(cp=8), np.arange(1 << 20)[None]
    batch = {
        "tokens": tokens,
        "labels": tokens + 1,
        "position_ids": tokens.copy(),
        "loss_mask": np.ones(tokens.shape, np.float32),
    }

    def ours():
        return reference.unshard({r: reference.shard(batch, layout, r) for r in range(8)}, layout)

    whole = ours()
    assert all(np.array_equal(whole[key], value) for key, value in batch.items())
    compare(ours, **{"a plain copy": (lambda: [value.copy() for value in batch.values()], 1 / 10)})
