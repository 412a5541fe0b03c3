"""transformers' real flash-attention path, over kernels in plain torch."""

import pytest
import transformers

from seqcheck import Case, Example, Layout
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.stand_ins import device
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.targets.trainer.attention import FLASH, flash_attentions
from seqcheck.tiny.models import tiny_model
from seqcheck.trace.run import Run


def broken(**options):
    driver = load(Job(target="transformers.trainer"))
    assert any(FLASH in option.choices for option in driver.spec.options)
    examples = (Example(completion=2), Example(completion=6), Example(completion=4))
    case = Case(examples=examples, options={"attn_implementation": FLASH, **options})
    verdicts = judge(Run(case, [driver.observe(case)]), all_rules())
    assert "documents-isolated" in verdicts
    return {rule for rule, found in verdicts.items() if found}


@pytest.mark.parametrize("collator", ["seq2seq", "flattening"])
def test_padded_and_flattened_batches_match_each_example_alone(collator):
    assert broken(collator=collator) == set()


def test_a_wrong_choice_of_boundaries_in_transformers_is_found(monkeypatch):
    flash = transformers.modeling_flash_attention_utils
    monkeypatch.setattr(flash, "_is_packed_sequence", lambda *_, **__: False)
    assert broken(collator="flattening") == {"documents-isolated"}


def test_a_gpu_with_only_flash_attention_3_searches_that(monkeypatch):
    monkeypatch.setenv(device.VARIABLE, "cuda")
    monkeypatch.setattr(transformers.utils, "is_flash_attn_3_available", lambda: True)
    assert flash_attentions(tiny_model(), Layout()) == ["flash_attention_3"]
