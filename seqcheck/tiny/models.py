"""Real tokenizers and models, small enough to build in memory. Recipes may call these."""

import copy
import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from string import ascii_letters
from typing import Any

from seqcheck.core.layout import Layout
from seqcheck.trace.vocabulary import BOS, EOS, PAD, SPECIAL_WORDS, UNK, word

CAUSAL = "LlamaForCausalLM"
CLASSIFIER = "LlamaForSequenceClassification"
VOCABULARY = 768
"""The model's vocabulary. A case with more tokens than this is judged without a model."""
LARGEST_VOCABULARY = 3072
"""The limit for a trainer that must run its model on a larger case. Logits grow with its square."""

# As in Llama 3 and Qwen: a word takes the space before it, and line breaks run together.
WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"

CHAT_TEMPLATE = (
    "{% if bos_token %}{{ bos_token }}{% endif %}"
    "{% for message in messages %}"
    "{% if message['role'] != 'assistant' %} <{{ message['role'] }}>{{ message['content'] }}"
    "{% else %} <assistant> {% generation %}"
    # A span that began with a space would begin in no token, and be left out of the mask.
    "{{ (message['content'] ~ ' ' ~ eos_token) | trim }}{% endgeneration %}"
    "{% endif %}{% endfor %}"
    "{% if add_generation_prompt %} <assistant>{% endif %}"
)
TOOL_CALLS = (
    "{% for call in message.tool_calls or [] %}"
    "{{ call.function.name }} {{ call.function.arguments | tojson }} {% endfor %}"
)
PIECES = r"t\d+;|<[^<>;\s]+>|\[/?[A-Z_]+\]|(?:(?!t\d+;)\w)+|[\s\S]"
"""The tokens under another template: a generated word, a tag, any other word, or a character."""


def with_content(expression: str) -> str:
    """Return a preamble for a chat template, which replaces the content of each `message`."""
    changed = f"dict(message, content={expression})"
    return (
        "{% set rewritten = namespace(messages=[]) %}{% for message in messages %}"
        f"{{% set rewritten.messages = rewritten.messages + [{changed}] %}}"
        "{% endfor %}{% set messages = rewritten.messages %}{{ '' }}"
    )


def tiny_tokenizer(
    *,
    pad_token_id: int = PAD,
    eos_token_id: int = EOS,
    bos: bool = False,
    size: int = 0,
    padding_side: str = "right",
    template: str = CHAT_TEMPLATE,
    words: tuple[str, ...] = (),
) -> Any:
    """Return a word-level tokenizer for ids below `size`. Like most tokenizers, it adds no EOS.

    Another chat `template` comes with `words`, the text of the first ids.
    """
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    size = max(size, pad_token_id + 1, eos_token_id + 1)
    size = VOCABULARY if size <= VOCABULARY else 1 << size.bit_length()
    spelt = dict(enumerate(words))
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(word_level_tokenizer(size, bos, words=words)),
        pad_token=spelt.get(pad_token_id, word(pad_token_id)),
        eos_token=spelt.get(eos_token_id, word(eos_token_id)),
        unk_token=word(UNK),
        padding_side=padding_side,
        chat_template=template,
        model_input_names=["input_ids", "attention_mask"],
        **({"bos_token": word(BOS)} if bos or words else {}),
    )


@cache
def word_level_tokenizer(
    size: int, bos: bool, splits_words: bool = False, words: tuple[str, ...] = ()
) -> str:
    """Return the `tokenizer.json` of a tokenizer that has one word for each id below `size`.

    With `splits_words`, a generated word is one token even if no space parts it from other text.
    `words` are the text of the first ids under another template, where whitespace is a token too.
    """
    spelt = [*words, *map(word, range(len(words), size))]
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    splitters: list[Any] = [] if words else [{"type": "WhitespaceSplit"}]
    if words or splits_words:
        pattern = {"Regex": PIECES if words else r"t\d+;"}
        splitters.append(
            {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        )
    start = {"SpecialToken": {"id": word(BOS), "type_id": 0}}
    one, two = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    adds_bos = {
        "type": "TemplateProcessing",
        "single": [start, one],
        "pair": [start, one, two],
        "special_tokens": {word(BOS): {"id": word(BOS), "ids": [BOS], "tokens": [word(BOS)]}},
    }
    parts = {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **flags}
            for token, text in SPECIAL_WORDS.items()
            if text == spelt[token]
        ],
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
        "post_processor": adds_bos if bos else None,
        "model": {
            "type": "WordLevel",
            "vocab": {text: token for token, text in enumerate(spelt)},
            "unk_token": word(UNK),
        },
    }
    return json.dumps(parts)


def byte_tokenizer(template: str, special: list[str], tags: list[str], end: str) -> Any:
    """Return a tokenizer for a chat template that comes without one.

    Each byte is a token. A space merges with the letter after it, and so do two line breaks.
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


def llama_fields(
    vocabulary: int, width: int, layers: int, heads: int, spread: float
) -> dict[str, Any]:
    """Return the config fields of a tiny Llama.

    `spread` is the weights' standard deviation. It must be far above the usual 0.02, at which
    attention is nearly uniform and a leak hardly moves the logits.
    """
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "initializer_range": spread,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "use_cache": False,
    }


def tiny_config(attention: str = "sdpa", heads: int = 4, **overrides: Any) -> Any:
    from transformers import LlamaConfig

    fields = llama_fields(VOCABULARY, width=8 * heads, layers=1, heads=heads, spread=0.3)
    return LlamaConfig(**fields, attn_implementation=attention, **overrides)


@contextmanager
def fixed_seed() -> Iterator[None]:
    """Seed torch's CPU generator with 0 inside the block, and restore its state afterwards."""
    import torch

    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


def tiny_model(
    head: str = CAUSAL,
    attention: str = "sdpa",
    heads: int = 4,
    architecture: str | None = None,
    vocabulary: int | None = None,
) -> Any:
    """Return a new tiny model, with the same weights every time and on every rank.

    It is a Llama unless `architecture` gives another model type and its sizes, as JSON.
    """
    model = copy.deepcopy(_prototype(head, attention, heads, architecture))
    if vocabulary:
        with fixed_seed():
            model.resize_token_embeddings(vocabulary)
    return model


def save_on_this_rank(model: Any, folder: str) -> None:
    """Save the model for `from_pretrained`. `save_pretrained` writes on the first rank alone."""
    import torch

    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), f"{folder}/pytorch_model.bin")


def heads_for(layout: Layout) -> int:
    """Return a number of attention heads that Ulysses and TP can split over the layout's ranks."""
    return math.lcm(4, layout.sp * layout.tp)


@cache
def _prototype(head: str, attention: str, heads: int, architecture: str | None) -> Any:
    import transformers

    with fixed_seed():
        if head == CAUSAL and architecture:
            return model_of(architecture, attention)
        labels = {"num_labels": 1, "pad_token_id": PAD} if head == CLASSIFIER else {}
        return getattr(transformers, head)(tiny_config(attention, heads, **labels))


def model_of(architecture: str, attention: str = "sdpa") -> Any:
    """Build a causal model from JSON that holds its `model_type` and the fields of its config.

    A type that `AutoModelForCausalLM` does not load is multimodal, and is built whole.
    """
    import transformers

    config = transformers.AutoConfig.for_model(**json.loads(architecture))
    # Before 5.0.0, models that take audio are loaded as sequence-to-sequence models.
    others = ("ImageTextToText", "MultimodalLM", "Vision2Seq", "Seq2SeqLM")
    for task in ("CausalLM", *(() if config.is_encoder_decoder else others)):
        auto = getattr(transformers, f"AutoModelFor{task}", None)
        if auto and type(config) in auto._model_mapping:
            kind = auto._model_mapping[type(config)]
            if not getattr(kind, "_supports_sdpa", True):
                attention = "eager"
            # The deprecated `AutoModelForVision2Seq.from_config` takes only a config.
            build = kind._from_config if task == "Vision2Seq" else auto.from_config
            return build(config, attn_implementation=attention)
    raise ValueError("it is no causal language model")


def backbone_of(model: Any) -> Any:
    """Return the module whose output the model's head reads."""
    return getattr(model.base_model, "decoder", model.base_model)
