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


def test_whole_check(compare, tmp_path):
    report = tmp_path / "report.json"
    words = ("-m", "seqcheck", "check", f"{EXAMPLE}:Padded", "--json", report)
    compare(
        lambda: python(*words),
        rounds=5,
        **{"import torch": (lambda: python("-c", "import torch"), 1 / 2.5)},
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
