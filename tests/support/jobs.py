"""Small jobs to preflight, over the word-level tokenizer, in which one word is one token."""

import json
from pathlib import Path

import yaml

import seqcheck
from seqcheck.preflighting.config import trl_config
from seqcheck.preflighting.inspection import Inspection
from seqcheck.tiny.models import tiny_tokenizer


def words(count, first=20):
    return "".join(f" t{first + index};" for index in range(count))


def split(prompt, completion):
    return {"prompt": words(prompt), "completion": words(completion, 100)}


def chat(*lengths):
    roles = ("user", "assistant") * len(lengths)
    return {"messages": [{"role": r, "content": words(n)} for r, n in zip(roles, lengths)]}  # noqa: B905


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write_job(folder, records, **config):
    """Returns the config's path. The data is beside it."""
    Path(folder, "data.jsonl").write_text(jsonl(records))
    config = {"datasets": [{"path": "json", "data_files": "data.jsonl"}]} | config
    Path(folder, "job.yaml").write_text(yaml.safe_dump(config))
    return Path(folder, "job.yaml")


def read_config(path):
    return trl_config.read(path, Inspection(path.parent, lambda *_: None, runs=False))


def data_pass(folder, records, *, options=None, **config):
    options = {"tokenizer": tiny_tokenizer(), "data_only": True} | (options or {})
    return seqcheck.preflight(write_job(folder, records, **config), **options)


def flagged(report):
    """Each finding's rule and cause, with its records."""
    return {(r.rule, r.cause): r.rows for r in report.results if r.is_finding}
