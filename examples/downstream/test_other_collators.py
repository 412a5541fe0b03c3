"""Each finding in litgpt's and LLaMA-Factory's collators, and its workaround, without seqcheck."""

import sys
from pathlib import Path

import pytest
import torch
from litgpt.data.base import get_sft_collate_fn
from llamafactory.v1.plugins.trainer_plugins.batching import _pack_padding_free_samples
from llamafactory.v1.utils.helper import pad_and_truncate
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast


def test_litgpt_pads_to_the_longest_row_before_it_truncates():
    def allocated(length):
        ids, counts = torch.arange(length), {"raw": length, "raw_plus_prompt_template": length}
        batch = get_sft_collate_fn(4)([{"input_ids": ids, "labels": ids, "token_counts": counts}])
        return batch["input_ids"].untyped_storage().nbytes() // 8

    assert (allocated(100), allocated(4)) == (100, 4)


@pytest.mark.parametrize("collate", [pad_and_truncate, _pack_padding_free_samples])
def test_llamafactory_takes_no_column_of_numbers(collate):
    row = {"input_ids": [3], "labels": [3]}
    with pytest.raises((IndexError, TypeError)):
        collate([row | {"id": 7}], 4)
    assert collate([row | {"id": "7"}], 4)


def test_llamafactory_leaves_the_positions_of_a_neat_pack_unpadded(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent / "stubs")
    monkeypatch.delitem(sys.modules, "torchaudio", raising=False)
    from llamafactory.data import TEMPLATES, SFTDataCollatorWith4DAttentionMask

    words = Tokenizer(models.WordLevel({"P": 0, "a": 1}, "P"))
    collate = SFTDataCollatorWith4DAttentionMask(
        PreTrainedTokenizerFast(tokenizer_object=words, pad_token="P"),
        template=TEMPLATES["default"],
        pad_to_multiple_of=8,
        block_diag_attn=True,
        neat_packing=True,
    )

    def widths(cutoff_len):
        ones = [1] * cutoff_len
        pack = {"input_ids": ones, "labels": ones, "attention_mask": ones}
        batch = collate([pack | {"position_ids": list(range(cutoff_len))}])
        return batch["input_ids"].shape[1], batch["position_ids"].shape[1]

    assert (widths(12), widths(16)) == ((16, 12), (16, 16))
