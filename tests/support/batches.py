"""The steps that the tests' collators make their batches with."""

import torch

X = -100


def pad(rows, value, left=False, width=None):
    width = width or max(map(len, rows))
    fills = [[value] * (width - len(row)) for row in rows]
    return [
        fill + list(row) if left else list(row) + fill
        for row, fill in zip(rows, fills, strict=True)
    ]


def column(rows, key):
    return [list(row[key]) for row in rows]


def headless(rows):
    """Each row's labels, with the first masked."""
    return [[X, *row["labels"][1:]][: len(row["labels"])] for row in rows]


def padded(rows, value=0, left=False, width=None):
    ids = column(rows, "input_ids")
    return {
        "input_ids": pad(ids, value, left, width),
        "labels": pad(headless(rows) if left else column(rows, "labels"), X, left, width),
        "attention_mask": pad([[1] * len(row) for row in ids], 0, left, width),
    }


def flat(rows):
    return {
        "input_ids": [[t for row in rows for t in row["input_ids"]]],
        "labels": [[t for row in headless(rows) for t in row]],
    }


def lengths(rows):
    return [len(row["input_ids"]) for row in rows]


def counts(sizes, first=0):
    return [first + p for size in sizes for p in range(size)]


def tensors(batch):
    return {key: torch.tensor(value, dtype=torch.long) for key, value in batch.items()}


def cut(rows, part):
    return [{key: row[key][part] for key in ("input_ids", "labels")} for row in rows]


def up(length, multiple):
    return length + -length % (multiple or 1)


def joined(rows, side, part=slice(None)):
    ids = [(list(row["prompt_ids"]) + list(row[side]))[part] for row in rows]
    live = [([0] * len(row["prompt_ids"]) + [1] * len(row[side]))[part] for row in rows]
    return ids, live


def pairs(ids, live):
    return {
        "input_ids": pad(ids, 0),
        "attention_mask": pad([[1] * len(r) for r in ids], 0),
        "completion_mask": pad(live, 0),
    }
