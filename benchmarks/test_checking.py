"""What a user waits for: a whole check, and the judging of one very long sequence."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from seqcheck import Case, Example, Policy
from seqcheck.core.observation import Encoding, Observation, Snapshot
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.trace.rows import token_rows
from seqcheck.trace.run import Run
from seqcheck.trace.source import Source

EXAMPLE = Path(__file__).parents[1] / "examples/collators.py"


def python(*words):
    subprocess.run([sys.executable, *words], check=True, capture_output=True, timeout=300)


WITHOUT_TORCH = """
def collate(rows):
    width = max(len(row["input_ids"]) for row in rows)
    ids = [list(row["input_ids"]) for row in rows]
    return {
        "input_ids": [row + [0] * (width - len(row)) for row in ids],
        "labels": [list(row["labels"]) + [-100] * (width - len(row["labels"])) for row in rows],
        "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in ids],
    }
"""


@pytest.mark.parametrize("imports_torch", [True, False])
def test_whole_check(compare, tmp_path, imports_torch):
    report, plain = tmp_path / "report.json", tmp_path / "plain.py"
    plain.write_text(WITHOUT_TORCH)
    target = f"{EXAMPLE}:Padded" if imports_torch else f"{plain}:collate"
    words = ("-m", "seqcheck", "check", target, "--json", report)
    compare(
        lambda: python(*words),
        rounds=5,
        **{"import torch": (lambda: python("-c", "import torch"), 1 / 2)},
    )
    assert max(result["cases"] for result in json.loads(report.read_text())["results"]) >= 200


@pytest.mark.parametrize("tokens", [1 << 18, 1 << 20])
def test_judge_one_sequence(compare, tokens):
    case, encoding = (
        Case(examples=(Example(prompt=100, completion=tokens - 100),)),
        Encoding(eos_token_id=1),
    )
    policy = Policy(max_length=tokens)
    rows = token_rows(Source(case, encoding, policy))
    collate = DataCollatorForLanguageModeling(0, padding_free=True)
    batch = collate(rows)

    def ours():
        seen = Observation(policy=policy, encoding=encoding, collated=[Snapshot.of(batch)])
        return judge(Run(case, [seen]), all_rules())

    verdicts = ours()
    assert len(verdicts) >= 9 and not any(verdicts.values())
    compare(ours, rounds=5, **{"TRL collating it": (lambda: collate(rows), 1)})
