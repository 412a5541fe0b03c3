"""transformers' real flash-attention path, over kernels in plain torch."""

import pytest
import torch
import transformers

from seqcheck import Case, Example, Layout
from seqcheck.rules.judge import judge
from seqcheck.rules.rule import all_rules
from seqcheck.stand_ins import cpu_patches, device
from seqcheck.stand_ins.flash_attention_kernels import flash_attn_func, flash_attn_varlen_func
from seqcheck.targets.catalogue import load
from seqcheck.targets.driver import Job
from seqcheck.targets.trainer.attention import FLASH, flash_attentions
from seqcheck.tiny.models import tiny_model
from seqcheck.trace.run import Run


def broken(**options):
    driver = load(Job(target="transformers.trainer"))
    assert any(FLASH in option.choices for option in driver.spec.options)
    assert cpu_patches.FLASH_KERNELS in driver.spec.stand_ins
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


@pytest.mark.parametrize("window", [-1, 1])
def test_the_kernels_agree_with_sdpa(window):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(7, heads, 8, generator=generator) for heads in (4, 2, 2))
    bounds, document = torch.tensor([0, 3, 7], dtype=torch.int32), torch.arange(7) >= 3
    seen = (document == document[:, None]).tril().triu(-window if window > 0 else -7)
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), attn_mask=seen, enable_gqa=True
    ).transpose(0, 1)
    how = {"causal": True, "window_size": (window, window)}
    torch.testing.assert_close(
        flash_attn_varlen_func(q, k, v, bounds, bounds, 4, 4, **how), expected
    )
    last = flash_attn_func(q[None, 3:], k[None, 3:], v[None, 3:], **how)
    torch.testing.assert_close(last[0], expected[3:])


def test_a_gpu_with_only_flash_attention_3_searches_that(monkeypatch):
    monkeypatch.setenv(device.VARIABLE, "cuda")
    monkeypatch.setattr(transformers.utils, "is_flash_attn_3_available", lambda: True)
    assert flash_attentions(tiny_model(), Layout()) == ["flash_attention_3"]
