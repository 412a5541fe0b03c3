"""Two collators to try seqcheck on. The first is right, and the second has a common fault."""

import torch
from torch.nn.utils.rnn import pad_sequence


class Padded:
    """seqcheck fills and varies `pad_token_id` and `max_length`, because of their names."""

    def __init__(self, pad_token_id: int, max_length: int | None = None):
        self.pad_token_id, self.max_length = pad_token_id, max_length

    def __call__(self, rows):
        ids, labels = (
            [torch.tensor(row[key][: self.max_length], dtype=torch.long) for row in rows]
            for key in ("input_ids", "labels")
        )
        return {
            "input_ids": pad_sequence(ids, True, self.pad_token_id),
            "labels": pad_sequence(labels, True, -100),
            "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], True, 0),
        }


def padding_free(rows):
    """It forgets to mask each example's first label."""
    return {
        "input_ids": torch.tensor([[t for row in rows for t in row["input_ids"]]]),
        "labels": torch.tensor([[t for row in rows for t in row["labels"]]]),
        "position_ids": torch.tensor([[p for row in rows for p in range(len(row["input_ids"]))]]),
    }
