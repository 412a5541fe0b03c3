"""What the observer costs: under `seqcheck run`, and in the guard."""

import json
import subprocess
import sys
import time
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
import trl

import seqcheck
from seqcheck.command import records
from seqcheck.command.inputs import GeneratedFiles
from seqcheck.command.settings import Settings
from seqcheck.command.workspace import Workspace
from seqcheck.guarding.gradient import GradientReader
from seqcheck.guarding.guard import Guard
from seqcheck.observer.observer import Observer
from seqcheck.tiny.models import tiny_model, tiny_tokenizer

ROOT, BIN = Path(__file__).parents[1], Path(sys.executable).parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQCHECK = (sys.executable, "-m", "seqcheck", "run")
TWO_RANKS = (f"{BIN}/torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
COMMANDS = {
    "loop": [sys.executable, f"{ROOT}/examples/run/loop.py", "{model}", "{data}"],
    "tp_pp": [*TWO_RANKS, f"{ROOT}/matrix/jobs/tp_pp.py", "{model}", "{data}", "--pp=2"],
    "trl": [f"{BIN}/trl", "sft", "--config", f"{{config:{ROOT}/examples/run/trl.yaml}}"],
}


def execute(*words):
    subprocess.run(words, check=True, capture_output=True, timeout=1200)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_whole_run(benchmark, record, tmp_path, name):
    """The four ways take turns, since the machine's speed wanders."""
    observed = ("--set", "records=48", "--", *COMMANDS[name])
    settings = Settings(records=48)
    inputs = GeneratedFiles(tmp_path / "inputs", settings, 0, {})
    inputs.write(records.first_case(settings, 0))
    ways = {
        "alone": Workspace(tmp_path, inputs, {}, None).filled(COMMANDS[name]),
        "run once": (*SEQCHECK, "--no-reruns", *observed),
        "with reruns": (*SEQCHECK, "--max-examples", "1", *observed),
        "searched": (*SEQCHECK, *observed),
    }
    times = {way: [] for way in ways}

    def each_once():
        for way, words in ways.items():
            began = time.perf_counter()
            execute(*words)
            times[way].append(time.perf_counter() - began)

    benchmark.pedantic(each_once, rounds=2)
    for way, limit in (("run once", 1.3), ("with reruns", 1.8), ("searched", 3)):
        record(f"alone, {way}", min(times["alone"]), min(times[way]), 1 / limit)


def test_seqchecks_own_time_and_memory(benchmark, record, tmp_path):
    """The controller reads ten times the records, and so ten times the steps."""

    def measured(count):
        code = (
            "import sys, time; from seqcheck.command.runner import run;"
            f"run(sys.argv[1:], settings={{'records': {count}}}, reruns=False);"
            "peak = open('/proc/self/status').read().partition('VmHWM:')[2].split()[0];"
            "print(time.process_time(), int(peak) / 1024)"
        )
        job = (sys.executable, ROOT / "tests/loops/small_lm.py", "{model}", "{data}")
        output = subprocess.check_output([sys.executable, "-c", code, *job], timeout=1200)
        return list(map(float, output.split()))

    few = measured(200)
    many = benchmark.pedantic(measured, (2000,), rounds=1)
    record("200 records, ten times over", 10 * few[0], many[0], 1)
    record("200 records", few[1], many[1], 1 / 1.1, unit="MB")


@pytest.mark.parametrize(
    ("vocabulary", "engine"), [("own", "plain"), ("150000", "plain"), ("150000", "zero3")]
)
def test_steps_of_a_real_model(benchmark, record, tmp_path, vocabulary, engine):
    """16 steps hold one that is probed for attention, as any 16 do."""

    def measured(*runner):
        script, figures = Path(__file__).with_name("real_steps.py"), tmp_path / "figures.json"
        python = TWO_RANKS if engine == "zero3" else [sys.executable]
        execute(*runner, *python, script, SMOL, vocabulary, figures, "16")
        return json.loads(figures.read_text())

    runner = (*SEQCHECK, "--deadline", "1200", "--allow-write", tmp_path, "--")
    pairs = []
    benchmark.pedantic(lambda: pairs.append((measured(), measured(*runner))), rounds=3)
    for figure, unit, limit in (("seconds", "s", 1.3), ("megabytes", "MB", 1.1)):
        alone, observed = (min(run[figure] for run in runs) for runs in zip(*pairs, strict=True))
        record("16 steps alone", alone, observed, 1 / limit, unit=unit)


@pytest.fixture
def guards_share(benchmark, record, monkeypatch):
    """The guard's own time is clocked, since noise between two trainings is far above 1%."""
    own, running = [0.0], []

    def clock(owner, name):
        real = getattr(owner, name)

        def clocked(*args):
            running.append(time.process_time())
            try:
                return real(*args)
            finally:
                began = running.pop()
                own[0] += 0 if running else time.process_time() - began

        monkeypatch.setattr(owner, name, clocked)

    clock(Guard, "_on_call")
    clock(GradientReader, "_after_backward")
    for hook in ("before_module", "after_module", "_close", "_after_backward"):
        clock(Observer, hook)

    def measure(guarded, train):
        torch.set_num_threads(1)
        guard = seqcheck.guard(guarded, pad_token_id=0)
        began = time.process_time()
        benchmark.pedantic(train, rounds=1)
        record("training", time.process_time() - began, own[0], 100)
        assert {result.status for result in guard.report.results} == {"passed"}

    return measure


def test_the_guard_in_a_trainer(guards_share, tmp_path):
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(32), 0.6, 2400).astype(int) + 1
    rows = [{"input_ids": [*random.integers(20, 700, n).tolist(), 1]} for n in lengths]
    config = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        tiny_model(),
        trl.SFTConfig(tmp_path, max_steps=300, disable_tqdm=True, logging_steps=300, **config),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tiny_tokenizer(),
    )
    guards_share(trainer, trainer.train)


@pytest.mark.parametrize("name", ["tiny", "distilbert/distilgpt2"])
def test_the_guard_in_a_loop_with_its_own_loss(guards_share, name):
    is_tiny = name == "tiny"
    model = tiny_model() if is_tiny else transformers.AutoModelForCausalLM.from_pretrained(name)
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    torch.manual_seed(0)

    def train():
        for ids in torch.randint(20, 700, (300, 8 if is_tiny else 1, 64)):
            logits = model(ids, use_cache=False).logits[:, :-1]
            torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    guards_share(model, train)
