"""The rule that docs/architecture.md adds runs in the search, the guard and preflight."""

import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from batches import padded, tensors
from verdicts import ROOT, finding, rules

import seqcheck
from seqcheck.rules.rule import RULES
from seqcheck.tiny.models import tiny_model

RULE = "ids-fit-int32"
ROWS = [{"input_ids": [20, 21, 22], "labels": [20, 21, 22]}] * 2


@pytest.fixture(autouse=True)
def the_documented_rule():
    code, _ = re.findall(r"(?s)```py\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    with patch.dict(RULES):
        exec(code, {})
        yield


def too_large(rows):
    batch = {key: np.array(value, np.int64) for key, value in padded(rows).items()}
    batch["input_ids"][:, :1] += 1 << 32
    return batch


def test_in_the_search():
    assert RULE in rules(seqcheck.check(padded, max_examples=10), "passed")
    found = finding(seqcheck.check(too_large, max_examples=10), RULE)
    assert found.witness.size == 1 and found.table


def test_in_the_guard():
    class Model(torch.nn.Module):
        def forward(self, **batch):
            return None

    model = Model()
    with seqcheck.guard(model) as guard:
        model(**tensors(padded(ROWS)))
        assert RULE in rules(guard.report, "passed")
        with pytest.warns(UserWarning, match="row 0, column 0 needs over 32 bits"):
            model(**too_large(ROWS))


@pytest.mark.parametrize(("collate", "status"), [(padded, "passed"), (too_large, "failed")])
def test_in_preflight(tmp_path, collate, status):
    config = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[])
    trainer = transformers.Trainer(tiny_model(), config, lambda rows: tensors(collate(rows)), ROWS)
    assert RULE in rules(seqcheck.preflight(trainer, data_only=True), status)
