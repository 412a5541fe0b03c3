"""Targets that record that they ran, block until released, or kill their process."""

import json
import os
import signal
import time
from pathlib import Path

import seqcheck

SEEN = ("RANK", "LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "TORCHELASTIC_RUN_ID", "TMPDIR")


def marks(folder):
    return [json.loads(path.read_text()) for path in Path(folder).glob("*.mark")]


def _mark(name):
    mark = {"name": name, "pid": os.getpid()} | {key: os.environ.get(key) for key in SEEN}
    partial = Path(f"{name}-{os.getpid()}.partial")
    partial.write_text(json.dumps(mark))
    partial.rename(partial.with_suffix(".mark"))


def get_batch(loader, layout, name="", until=None, dies=False):
    _mark(name)
    print(f"hello from rank {os.environ['RANK']}", flush=True)
    while until and not Path(until).exists() and os.environ["RANK"] == "1":
        time.sleep(0.05)
    if dies and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    return seqcheck.reference.broadcast_batch(next(loader) if loader else None)


ranks = seqcheck.Target(get_batch, kind="get_batch")


def collate(rows, name="", dies=False):
    _mark(name)
    if dies:
        os.kill(os.getpid(), signal.SIGKILL)
    return seqcheck.reference.collate_sft(rows)
