"""Each collator as `collate(rows, pad_token_id, multiple)`. To test yours, add it to a dict."""

from functools import cache, partial

import tokenizers
import transformers
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from seqcheck import reference

VOCABULARY = 256


@cache
def tokenizer(pad_token_id=0, padding_side="right"):
    words = tokenizers.models.WordLevel({f"<{i}>": i for i in range(VOCABULARY)}, "<3>")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words),
        pad_token=f"<{pad_token_id}>",
        eos_token="<1>",
        padding_side=padding_side,
    )


def tiny_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=1, **sizes)
    return transformers.LlamaForCausalLM(config)


def reference_sft(rows, pad_token_id=0, multiple=None, **options):
    return reference.collate_sft(
        rows, pad_token_id=pad_token_id, pad_to_multiple_of=multiple, **options
    )


def trl_sft(rows, pad_token_id=0, multiple=None, **options):
    collate = DataCollatorForLanguageModeling(
        pad_token_id, pad_to_multiple_of=multiple, return_position_ids=True, **options
    )
    return collate(rows)


def transformers_seq2seq(rows, pad_token_id=0, multiple=None, padding_side="right"):
    words = tokenizer(pad_token_id, padding_side)
    return transformers.DataCollatorForSeq2Seq(words, pad_to_multiple_of=multiple)(rows)


def transformers_flattening(rows, pad_token_id=0, multiple=None):
    """It never pads."""
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    return collate(rows)


PADDED = {
    "reference": reference_sft,
    "reference_left": partial(reference_sft, padding_side="left"),
    "trl": trl_sft,
    "transformers": transformers_seq2seq,
    "transformers_left": partial(transformers_seq2seq, padding_side="left"),
}
FLAT = {
    "reference_flat": partial(reference_sft, padding_free=True),
    "trl_flat": partial(trl_sft, padding_free=True),
    "transformers_flat": transformers_flattening,
}
