"""Tokenised rows as the samples that SFTDataset reads."""

from itertools import groupby

from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import IGNORE

SFT_TOKENIZER = (
    "for SFT, seqcheck's own tokenizer makes the labels, and masks each conversation's first "
    "token as a chat template's header would"
)


def messages_of(pack: list[Row]) -> list[dict[str, str]]:
    """For each row, a system message, which starts a conversation, and then its turns."""
    messages = []
    for row in pack:
        messages.append({"role": "system", "content": ""})
        labelled = zip(row["input_ids"], row["labels"], strict=True)
        for trained, turn in groupby(labelled, key=lambda pair: pair[1] != IGNORE):
            content = " ".join(str(token) for token, _ in turn)
            messages.append({"role": "assistant" if trained else "user", "content": content})
    return messages


def fitting_packs(rows: list[Row], seq_length: int, cp: int) -> list[list[Row]]:
    """SFTDataset expects packs that were made to fit, and cuts only a conversation that cannot."""
    packs: list[list[Row]] = []
    room = 0
    for row in rows:
        padded = len(row["input_ids"]) + -len(row["input_ids"]) % (2 * cp if cp > 1 else 1)
        if padded > room or not packs:
            packs.append([])
            room = seq_length
        packs[-1].append(row)
        room -= padded
    return packs
