"""A tokenizer for a chat template that comes without one. Recipes may call this."""

from string import ascii_letters
from typing import Any

# As in Llama 3 and Qwen: a word takes the space before it, and line breaks run together.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_tokenizer(template: str, special: list[str], tags: list[str], end: str) -> Any:
    """Return a tokenizer in which each byte is a token, and which has a few typical merges.

    A space merges with the letter after it, and two line breaks merge with each other.
    """
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    merges = [("Ċ", "Ċ"), *(("Ġ", letter) for letter in ascii_letters)]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    built = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    built.decoder = decoders.ByteLevel()
    built.add_special_tokens(special)
    built.add_tokens(tags)
    return PreTrainedTokenizerFast(
        tokenizer_object=built,
        bos_token="<bos>",
        eos_token=end,
        pad_token="<pad>",
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
    )
