"""What the preflight of a command costs, beside the trainer's own start and data preparation."""

import random
import threading
import time
from contextlib import suppress

import psutil
import pytest
import real_jobs
import transformers

import seqcheck
from seqcheck.preflighting.command.launching import Launcher

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_chats(count):
    """Each has about 200 tokens."""
    generator = random.Random(0)
    records = (
        [
            {"role": role, "content": real_jobs.sentence(generator, generator.randint(10, 90))}
            for role in ("user", "assistant")
        ]
        for _ in range(count)
    )
    real_jobs.write("data/train.jsonl", ({"messages": each} for each in records))


def own_memory():
    """Return the anonymous memory of this process and of all that it has started."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            memory = process.memory_info()
            total += memory.rss - memory.shared
    return total


@pytest.mark.parametrize("count", [1_000, 100_000])
@pytest.mark.parametrize("trainer", ["trl", "llamafactory"])
def test_a_verdict(benchmark, record, tmp_path, monkeypatch, trainer, count):
    """The job cannot start here alone, so its own time is that to its first batch in this run."""
    monkeypatch.chdir(tmp_path)
    real_jobs.model_folder("model", vocabulary=150_000)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, chat_template=real_jobs.CHATML)
    tokenizer.save_pretrained("model")
    write_chats(count)
    command, pins = real_jobs.write_job(trainer, 2048)
    starts = []
    sizes = []
    run = Launcher.run

    def timed(*args, **options):
        began = time.time()
        done = run(*args, **options)
        starts.append(max(file.stat().st_mtime for file in done.folder.glob("*.draws")) - began)
        return done

    def watch():
        while not ended.wait(0.2):
            sizes.append(own_memory())

    monkeypatch.setattr(Launcher, "run", timed)
    ended = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    options = {"data": "data/train.jsonl", "pins": pins}
    report = benchmark.pedantic(seqcheck.preflight, (command,), options)
    ended.set()
    assert (report.exit_code, report.data.seen) == (0, count)
    record("its first batch", starts[0], benchmark.stats.stats.min, 1 / 3)
    record("the limit", 12, max(sizes) / 1e9, 1, unit="GB")
