"""The data pass beside the trainer's own work, and `check_batch` beside collation.

All times here are CPU times.
"""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
import yaml
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

import seqcheck

SCRIPT = Path(__file__).with_name("data_pass.py")
WORDS = ["the", "model", "reads", "a", "long", "batch", "of", "tokens", "and", "then", "stops"]
torch.set_num_threads(1)


def cpu_seconds(function):
    began = time.process_time()
    function()
    return time.process_time() - began


@pytest.fixture
def beside(benchmark, record):
    """Runs the two in turn, and records the best CPU time of each."""

    def run(ours, theirs, peer, target, rounds):
        times = []
        benchmark.pedantic(
            lambda: times.append((cpu_seconds(theirs), cpu_seconds(ours))), rounds=rounds
        )
        record(peer, *np.min(times, axis=0), target)

    return run


def write_job(folder, records, **config):
    with (folder / "data.jsonl").open("w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    config["datasets"] = [{"path": "json", "data_files": str(folder / "data.jsonl")}]
    (folder / "job.yaml").write_text(yaml.safe_dump(config))
    return folder / "job.yaml"


def records(form, count, typical):
    random = np.random.default_rng(0)

    def length():
        return int(random.lognormal(np.log(typical), 0.6)) + 1

    def turn(role):
        return [{"role": role, "content": " ".join(random.choice(WORDS, length() // 2))}]

    for _ in range(count):
        if form == "tokens":
            yield {"input_ids": [*random.integers(20, 700, length()).tolist(), 1]}
        elif form == "pairs":
            yield {
                "prompt": turn("user"),
                "chosen": turn("assistant"),
                "rejected": turn("assistant"),
            }
        else:
            yield {"messages": turn("user") + turn("assistant")}


@pytest.mark.parametrize(
    ("form", "config"),
    [
        ("chats", {}),
        ("chats", {"packing": True}),
        ("chats", {"per_device_train_batch_size": 1}),
        ("pairs", {}),
        ("tokens", {}),
        ("tokens", {"per_device_train_batch_size": 1}),
    ],
    ids=["chats", "packed", "chats_singly", "pairs", "tokens", "tokens_singly"],
)
def test_data_pass(beside, tmp_path, form, config):
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            "HuggingFaceTB/SmolLM2-135M-Instruct"
        )
    except OSError:
        pytest.skip("The SmolLM2 tokenizer cannot be reached.")
    script, batches = runpy.run_path(str(SCRIPT)), set()
    job = write_job(tmp_path, records(form, 3000, 200), max_length=512, **config)
    beside(
        lambda: batches.add(script["ours"](job, tokenizer)),
        lambda: batches.add(script["theirs"](job, tokenizer)),
        "the trainer",
        1 / 1.5,
        rounds=5 if form == "tokens" else 2,
    )
    assert len(batches) == 1


def test_data_pass_at_scale(benchmark, record, tmp_path):
    """Short rows of tokens are the trainer's cheapest, so seqcheck's share is largest there."""
    figures, config = {}, {"max_length": 64, "per_device_train_batch_size": 50}

    def measure():
        for count in (100_000, 1_000_000):
            job = write_job(tmp_path, records("tokens", count, 16), **config)
            for who in ("ours", "theirs"):
                words = [sys.executable, SCRIPT, who, job]
                printed = subprocess.check_output(words, text=True, timeout=3600)
                figures[who, count] = json.loads(printed.splitlines()[-1])
                print(who, count, figures[who, count], flush=True)

    benchmark.pedantic(measure, rounds=1)
    for count in (100_000, 1_000_000):
        theirs, ours = figures["theirs", count], figures["ours", count]
        assert ours[0] == theirs[0] == count // 50
        record(f"trainer, {count:,}", theirs[1], ours[1], 1 / 1.5)
        record(f"trainer, {count:,}", theirs[2], ours[2], None, unit="MB")
    record("10 x 100,000 rows", 10 * figures["ours", 100_000][1], ours[1], 1 / 1.2)


@pytest.mark.parametrize("flat", [False, True], ids=["padded", "padding_free"])
def test_check_batch(beside, flat):
    random = np.random.default_rng(0)
    ids = [random.integers(2, 50_000, length).tolist() for length in range(2048, 1024, -16)]
    rows = [{"input_ids": row, "labels": row.copy()} for row in ids]
    collate = DataCollatorForLanguageModeling(0, padding_free=flat)
    batch = collate(rows)
    assert [r.status for r in seqcheck.check_batch(batch).results][:4] == ["passed"] * 4
    assert seqcheck.check_batch(batch).exit_code == 0
    beside(lambda: seqcheck.check_batch(batch), lambda: collate(rows), "TRL collating", 10, 30)
