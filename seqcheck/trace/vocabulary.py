"""Token ids. Special tokens are shared by all examples; every other id is used once."""

from seqcheck.core.fields import IGNORE as IGNORE
from seqcheck.core.observation import Markup

PAD, EOS, BOS, UNK, USER, ASSISTANT, IMAGE, OTHER_PAD, OTHER_EOS, SYSTEM, TOOL = range(11)
OPENS_IMAGE = 11
NONE = 12
"""To a command's tokenizer, the word that Python writes for a missing value."""
NEWLINE = 13
SPACE = 14
MARKUP = (USER, ASSISTANT, SYSTEM, TOOL, OTHER_EOS, 15)
"""The ids that another chat template's tags are given. Its other text is UNK."""
SHADES = 256
"""An image is of one shade, which is its number."""
FIRST_TRACED = 16

SPECIAL_WORDS = {
    PAD: "<pad>",
    EOS: "<eos>",
    BOS: "<bos>",
    UNK: "<unk>",
    USER: "<user>",
    ASSISTANT: "<assistant>",
    IMAGE: "<image>",
    OPENS_IMAGE: "<vision>",
    SYSTEM: "<system>",
    TOOL: "<tool>",
}
HEADERS = {"system": SYSTEM, "user": USER, "assistant": ASSISTANT, "tool": TOOL}
"""The token that opens a chat message of each role."""


def word(token: int) -> str:
    """The text that the word-level tokenizer turns into this id."""
    # Closed at both ends: as a pad token, a word is matched even inside a longer one.
    return SPECIAL_WORDS.get(token) or f"t{token};"


def markup_names(markup: Markup) -> dict[int, str]:
    """Return what a table calls the tokens of a chat template."""
    names = {BOS: "bos", UNK: "other", NEWLINE: "\\n", SPACE: "space"}
    return names | {token: markup.words[token] for token in MARKUP}


def example_name(index: int) -> str:
    """a, b, ... z, aa, ab, ..."""
    more, letter = divmod(index, 26)
    return (example_name(more - 1) if more else "") + chr(ord("a") + letter)


def is_desirable(example: int) -> bool:
    """The label of an unpaired preference example. Reversing or rotating a batch shows."""
    return example % 3 == 0
