"""The installed TRL and transformers, rule by rule.

`known-findings.json` holds what is known to be wrong with the releases in `constraints.txt`.
"""

import os
from pathlib import Path

import seqcheck

OPTIONS = {
    "known": Path(__file__).with_name("known-findings.json"),
    "seed": int(os.environ.get("SEQCHECK_SEED", 0)),
}


@seqcheck.parametrize("transformers.collators", "trl.pack", max_examples=100, **OPTIONS)
def test_collators(rule):
    rule()


@seqcheck.parametrize(
    "transformers.trainer",
    "trl.sft",
    "trl.dpo",
    "trl.kto",
    "trl.reward",
    max_examples=10,
    **OPTIONS,
)
def test_trainers(rule):
    rule()
