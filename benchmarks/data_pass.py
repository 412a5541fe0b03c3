"""The data pass, and the trainer's own preparation and collation of the same file.

As a script, it runs one of them on a job and prints its CPU seconds and its growth in memory.
"""

import json
import os
import re
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from unittest.mock import patch

import datasets
import trl
import yaml

import seqcheck
import seqcheck.preflighting.job.summary
from seqcheck.preflighting.data.preparation import processes
from seqcheck.tiny.models import tiny_model, tiny_tokenizer


def ours(job, tokenizer):
    return seqcheck.preflight(job, tokenizer=tokenizer, data_only=True).data.batches


# Hashing the tokenizer takes seconds, whatever the data. seqcheck skips it, so its peer does too.
@patch("datasets.fingerprint.Hasher.hash", lambda *_: uuid.uuid4().hex)
def theirs(job, tokenizer):
    config = yaml.safe_load(Path(job).read_text())
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as scratch:
        file = config.pop("datasets")[0]["data_files"]
        dataset = datasets.Dataset.from_json(file, cache_dir=scratch)
        on_cpu = {"use_cpu": True, "bf16": False, "report_to": []} | config
        on_cpu["dataset_num_proc"] = processes(len(dataset))
        if "chosen" in dataset.column_names:
            parts = (trl.DPOTrainer, tiny_model(), tiny_model(), trl.DPOConfig(scratch, **on_cpu))
        else:
            parts = (trl.SFTTrainer, tiny_model(), trl.SFTConfig(scratch, **on_cpu))
        trainer = parts[0](*parts[1:], train_dataset=dataset, processing_class=tokenizer)
        return sum(1 for _ in trainer.get_train_dataloader())


def anonymous_megabytes():
    """Mapped Arrow files count as resident too, though the system can drop them at any time."""
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


if __name__ == "__main__":
    run, tokenizer = {"ours": ours, "theirs": theirs}[sys.argv[1]], tiny_tokenizer()
    tiny_model(), trl.SFTTrainer, trl.DPOTrainer
    samples = [anonymous_megabytes()]

    def sample():
        while True:
            time.sleep(0.1)
            samples.append(anonymous_megabytes())

    threading.Thread(target=sample, daemon=True).start()
    began = sum(os.times()[:4])  # With the processes that prepare the data.
    batches = run(sys.argv[2], tokenizer)
    print(json.dumps([batches, sum(os.times()[:4]) - began, max(samples) - samples[0]]))
