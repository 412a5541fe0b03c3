"""Unchanged configs for 8 GPUs, with bf16, flash attention, packing and ZeRO-3, get a verdict."""

import json
from pathlib import Path

import pytest
import real_jobs
from real_jobs import CUT, EIGHT_GPUS, EMPTY, chats, write

import seqcheck

pytestmark = pytest.mark.long


@pytest.mark.parametrize("planted", [False, True])
@pytest.mark.parametrize("trainer", EIGHT_GPUS)
def test_it_names_the_planted_records_and_no_others(tmp_path, monkeypatch, trainer, planted):
    monkeypatch.chdir(tmp_path)
    real_jobs.model_folder("model")
    write("data/train.jsonl", chats(200, planted=planted))
    command, pins = real_jobs.write_job(trainer, 512)
    before = sorted(Path().rglob("*"))
    report = seqcheck.preflight(command, data="data/train.jsonl", pins=pins)
    assert not [r.message for r in report.results if r.status == "error"]
    about_data = [r for r in report.results if r.is_finding and r.target == "data"]
    assert {row for r in about_data for row in r.rows} == ({CUT, EMPTY} if planted else set())
    assert (report.exit_code, report.data.seen) == (0, 200), json.dumps(report.data.notes)
    assert not [r for r in report.results if r.link]
    assert sorted(Path().rglob("*")) == before
