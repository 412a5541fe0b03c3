"""A case's examples in the forms that targets take them."""

from typing import Any

import numpy as np

from seqcheck.core.observation import Array
from seqcheck.trace.source import Message, Source
from seqcheck.trace.vocabulary import EOS, IGNORE, is_desirable, word

Row = dict[str, Any]


def token_rows(source: Source, targets: str | None = "labels") -> list[Row]:
    """Return pre-tokenised rows. `targets` is the key that marks the trained SFT tokens."""
    rows: list[Row] = []
    for index, sides in enumerate(source.given):
        _, tokens, supervised, prompt = sides[0]
        if source.case.kind == "sft":
            row: Row = {"input_ids": tokens.tolist()}
            if targets == "labels":
                row[targets] = np.where(supervised, tokens, IGNORE).tolist()
            elif targets:
                row[targets] = supervised.astype(int).tolist()
        else:
            row = {"prompt_ids": tokens[:prompt].tolist()}
            row |= {f"{s.name or 'completion'}_ids": s.tokens[prompt:].tolist() for s in sides}
            if source.case.kind == "unpaired":
                row["label"] = is_desirable(index)
        rows.append(row)
    return rows


def text_rows(source: Source, *, split: bool, terminated: bool = False) -> list[Row]:
    """Return rows of text, or of messages for a chat. `split` keeps the prompt apart."""
    end = f" {word(EOS)}" if terminated else ""
    markup = source.encoding.markup

    def render(messages: list[Message], reasons: bool) -> tuple[Any, Any]:
        """Return all but the last message, and then that message."""
        if not source.encoding.chat:
            parts = [_text(message.tokens) for message in messages]
            return "".join(parts[:-1]), parts[-1] + end
        chat = [{"role": message.role, "content": _text(message.tokens)} for message in messages]
        if markup:
            for message in chat:  # A space is a token here.
                message["content"] = message["content"].replace(" ", "") or markup.filler
            chat[-1]["content"] = markup.reasoning * reasons + chat[-1]["content"]
        return chat[:-1], chat[-1:]

    rows = []
    for index, example in enumerate(source.rows):
        # The first pairs have a think block on one side, on the other, on neither and on both.
        reasons = index % 2 == 1
        prompt, completion = render(example.messages, reasons)
        row: Row = {"prompt": prompt, "completion": completion}
        if source.case.kind == "preference":
            chosen = render(example.messages, index % 3 == 0)[1]
            rejected = render(example.rejected, reasons)[1]
            row = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        elif source.case.kind == "unpaired":
            row["label"] = is_desirable(index)
        elif not split:
            row = {"messages" if source.encoding.chat else "text": prompt + completion}
        rows.append(row)
    return rows


def _text(tokens: Array) -> str:
    return "".join(f" {word(token)}" for token in tokens.tolist())
