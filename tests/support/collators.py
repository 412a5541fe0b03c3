"""A correct collator for each convention. Given `wrong=True`, each is subtly wrong instead."""

from itertools import accumulate

import numpy as np
import torch
from batches import (
    X,
    column,
    counts,
    cut,
    flat,
    joined,
    lengths,
    pad,
    padded,
    pairs,
    tensors,
    up,
)

TWINS = {}


def breaks(rule, kind="sft"):
    def register(factory):
        TWINS[factory.__name__] = (factory, rule, kind)
        return factory

    return register


@breaks("fields-aligned")
def padded_with_an_id(wrong=False):
    return lambda rows: padded(rows, X if wrong else 0)


@breaks("padding-unsupervised")
def lists_padded_right(wrong=False):
    return lambda rows: padded(rows) | ({"labels": pad(column(rows, "labels"), 0)} if wrong else {})


@breaks("padding-unsupervised")
def numpy_padded_left(wrong=False):
    def collate(rows):
        batch = padded(rows, left=True)
        if wrong:
            batch["labels"] = pad(column(rows, "labels"), X, left=True)
        return {key: np.array(value, np.int64) for key, value in batch.items()}

    return collate


@breaks("fields-aligned")
def pad_id_among_the_traced_ids(wrong=False):
    def collate(rows):
        batch = tensors(padded(rows, 21))
        batch["attention_mask"] = (
            torch.ones_like(batch["labels"]) if wrong else batch["input_ids"] != 21
        )
        return batch

    return collate


@breaks("fields-aligned")
def no_mask(wrong=False):
    return lambda rows: {
        k: v for k, v in padded(rows, 50256, left=wrong).items() if "mask" not in k
    }


@breaks("padding-unsupervised")
def no_mask_and_padded_with_eos(eos_token_id, wrong=False):
    def collate(rows):
        ids = pad(column(rows, "input_ids"), eos_token_id)
        return {
            "input_ids": ids,
            "labels": pad(column(rows, "labels"), eos_token_id if wrong else X),
        }

    return collate


@breaks("fields-aligned")
def one_row_is_still_a_batch(wrong=False):
    return lambda rows: {k: v.squeeze(0) if wrong else v for k, v in tensors(padded(rows)).items()}


@breaks("pure")
def no_cache_by_shape(wrong=False):
    masks = {}

    def collate(rows):
        batch = tensors(padded(rows))
        mask = batch["attention_mask"]
        return batch | {"attention_mask": masks.setdefault(mask.shape, mask) if wrong else mask}

    return collate


@breaks("tokens-conserved")
def sorted_rows(wrong=False):
    def collate(rows):
        by_length = {len(row["input_ids"]): row for row in rows}
        return tensors(
            padded(sorted(by_length.values() if wrong else rows, key=lambda r: -len(r["labels"])))
        )

    return collate


@breaks("tokens-conserved")
def narrow_ids(wrong=False):
    return lambda rows: {
        k: v.to(torch.int16 if wrong else torch.int32) for k, v in tensors(padded(rows)).items()
    }


@breaks("shift-exactly-once")
def shift_labels(wrong=False):
    def collate(rows):
        batch = padded(rows)
        shifted = [[*row[1:], X][: len(row)] for row in batch.pop("labels")]
        return batch | {"labels" if wrong else "shift_labels": shifted}

    return collate


@breaks("supervision-exact")
def megatron_keys(wrong=False):
    def collate(rows):
        ids = column(rows, "input_ids")
        marks = [row["labels"][:-1] if wrong else row["labels"][1:] for row in rows]
        return {
            "tokens": pad([row[:-1] for row in ids], 0),
            "labels": pad([row[1:] for row in ids], 0),
            "loss_mask": np.array(pad([[t != X for t in row] for row in marks], 0), np.float32),
        }

    return collate


@breaks("supervision-exact")
def completion_mask(wrong=False):
    def collate(rows):
        batch = padded(rows)
        live = np.array(batch.pop("labels")) != X
        return batch | {"completion_mask": live & np.roll(live, 1, axis=1) if wrong else live}

    return collate


def _positions_with(fill):
    def factory(wrong=False):
        def collate(rows):
            batch = padded(rows, left=wrong)
            width = len(batch["labels"][0])
            rest = [list(range(n)) + [fill(n, c) for c in range(n, width)] for n in lengths(rows)]
            return batch | {"position_ids": [list(range(width))] * len(rows) if wrong else rest}

        return collate

    return factory


for _name, _fill in {
    "zeros": lambda n, c: 0,
    "ones": lambda n, c: 1,
    "fresh": lambda n, c: c - n,
    "running": lambda n, c: c,
    "minus_one": lambda n, c: -1,
}.items():
    TWINS[f"padding_positions_{_name}"] = (_positions_with(_fill), "positions-correct", "sft")


@breaks("no-cross-document-target")
def position_resets(wrong=False):
    def collate(rows):
        batch = flat(rows) | {"position_ids": [counts(lengths(rows))]}
        return batch | ({"labels": [[t for row in rows for t in row["labels"]]]} if wrong else {})

    return collate


@breaks("positions-correct")
def half_precision_positions(wrong=False):
    def collate(rows):
        positions = torch.tensor(
            [counts(lengths(rows))], dtype=torch.half if wrong else torch.double
        )
        return tensors(flat(rows)) | {"position_ids": positions.long()}

    return collate


def _padding_as(segments):
    def factory(pad_to_multiple_of=None, wrong=False):
        def collate(rows):
            sizes, batch = lengths(rows), flat(rows)
            extra = up(sum(sizes), pad_to_multiple_of) - sum(sizes)
            batch = {
                "input_ids": [batch["input_ids"][0] + [0] * extra],
                "labels": [batch["labels"][0] + [X] * extra],
            }
            parts = segments(sizes, extra)
            offsets = torch.tensor([0, *accumulate(parts[::-1] if wrong else parts)]).int()
            offsets = torch.cat([offsets, offsets[-1:].repeat(2)])
            return batch | {
                "cu_seq_lens_q": offsets,
                "cu_seq_lens_k": offsets,
                "max_length_q": max(parts),
            }

        return collate

    return factory


for _name, _segments in {
    "one_segment": lambda sizes, extra: [*sizes, extra],
    "a_segment_a_token": lambda sizes, extra: sizes + [1] * extra,
    "part_of_the_last": lambda sizes, extra: [*sizes[:-1], sizes[-1] + extra],
    "nothing": lambda sizes, extra: sizes,
}.items():
    TWINS[f"padding_as_{_name}"] = (_padding_as(_segments), "boundaries-consistent", "sft")


@breaks("boundaries-consistent")
def max_seqlen(wrong=False):
    def collate(rows):
        sizes = lengths(rows)
        return flat(rows) | {
            "cu_seqlens": [0, *accumulate(sizes)],
            "max_seqlen": sizes[0] if wrong else max(sizes),
        }

    return collate


@breaks("boundaries-consistent")
def padded_boundaries(wrong=False):
    def collate(rows):
        sizes, parts = (
            lengths(rows),
            [padded([row], left=False, width=up(len(row["labels"]), 4)) for row in rows],
        )
        labels = [[X, *part["labels"][0][1:]][: len(part["labels"][0])] for part in parts]
        physical = sizes if wrong else [up(size, 4) for size in sizes]
        return {
            "input_ids": [[t for part in parts for t in part["input_ids"][0]]],
            "labels": [[t for row in labels for t in row]],
            "cu_seqlens": [0, *accumulate(sizes)],
            "cu_seqlens_padded": [0, *accumulate(physical)],
        }

    return collate


@breaks("boundaries-consistent")
def seq_idx(wrong=False):
    return lambda rows: (
        flat(rows)
        | {"seq_idx": [[i // (1 + wrong) for i, n in enumerate(lengths(rows)) for _ in range(n)]]}
    )


@breaks("boundaries-consistent")
def numbered_mask(wrong=False):
    def collate(rows):
        numbers = [
            min(i, 2) if wrong else i for i, n in enumerate(lengths(rows), 1) for _ in range(n)
        ]
        return flat(rows) | {"attention_mask": [numbers]}

    return collate


@breaks("boundaries-consistent")
def additive_dense_mask(wrong=False):
    def collate(rows):
        blocks = torch.block_diag(*(torch.ones(n, n) for n in lengths(rows)))
        allowed = (torch.ones_like(blocks) if wrong else blocks).tril()
        return flat(rows) | {"attention_mask": allowed.log()[None, None]}

    return collate


@breaks("fields-aligned")
def inverted_dense_mask(wrong=False):
    def collate(rows):
        batch = padded(rows)
        hidden = ~np.tri(len(batch["labels"][0]), k=int(wrong), dtype=bool)
        return batch | {"attention_mask": hidden[None, None]}

    return collate


@breaks("supervision-exact")
def own_key_names(wrong=False):
    def collate(rows):
        batch = padded(rows)
        targets = pad(column(rows, "input_ids"), X) if wrong else batch["labels"]
        return {
            "x": batch["input_ids"],
            "y": targets,
            "keep": batch["attention_mask"],
            "n": len(rows),
        }

    return collate


@breaks("length-divisible")
def multiple_beyond_the_limit(max_length=32, pad_to_multiple_of=None, wrong=False):
    def collate(rows):
        rows = cut(rows, slice(max_length))
        width = up(max(lengths(rows)), pad_to_multiple_of)
        return padded(rows, width=min(width, max_length) if wrong else width)

    return collate


@breaks("length-bounded")
def truncates_first(max_length, wrong=False):
    if wrong:
        return lambda rows: {k: v[:, :max_length] for k, v in tensors(padded(rows)).items()}
    return lambda rows: tensors(padded(cut(rows, slice(max_length))))


@breaks("truncation-per-example")
def keeps_either_end(max_length, truncation_mode, wrong=False):
    part = slice(max_length) if truncation_mode == "keep_start" else slice(-max_length, None)
    if wrong:
        return lambda rows: {k: [row[part] for row in v] for k, v in padded(rows).items()}
    return lambda rows: padded(cut(rows, part))


@breaks("pad-id-irrelevant")
def any_pad_id(pad_token_id, wrong=False):
    def collate(rows):
        batch = tensors(padded(rows, pad_token_id))
        if wrong:
            batch["labels"][batch["input_ids"] == pad_token_id] = X
        return batch

    return collate


@breaks("supervision-exact")
def pads_with_eos(eos_token_id, wrong=False):
    return any_pad_id(eos_token_id, wrong)


@breaks("one-terminator")
def appends_eos(eos_token_id, wrong=False):
    return lambda rows: padded(
        [
            {
                "input_ids": [*row["input_ids"], eos_token_id],
                "labels": [*row["labels"], X if wrong else eos_token_id],
            }
            for row in rows
        ]
    )


@breaks("pure")
def leaves_its_rows_alone(wrong=False):
    def collate(rows):
        batch = padded(rows)
        for row in rows if wrong else ():
            row["labels"][:1] = [X]
        return batch

    return collate


@breaks("pure")
def owns_its_output(wrong=False):
    buffers = {}

    def collate(rows):
        batch = tensors(padded(rows))
        reused = buffers.setdefault(batch["labels"].shape, batch) if wrong else batch
        return {key: reused[key].copy_(value) for key, value in batch.items()}

    return collate


@breaks("extra-keys-irrelevant")
def ignores_other_keys(wrong=False):
    return lambda rows: padded(
        [{k: list(v) for k, v in row.items()} for row in rows] if wrong else rows
    )


@breaks("pairs-aligned", "preference")
def chosen_then_rejected(wrong=False):
    def collate(rows):
        (a, a_live), (b, b_live) = (
            joined(rows, "chosen_ids"),
            joined(rows[::-1] if wrong else rows, "rejected_ids"),
        )
        return pairs(a + b, a_live + b_live)

    return collate


@breaks("truncation-per-example", "preference")
def pairs_cut_as_one(max_length, truncation_mode="keep_start", wrong=False):
    part = slice(max_length) if truncation_mode == "keep_start" else slice(-max_length, None)

    def collate(rows):
        if wrong:
            rows = [
                {k: row[k][part] for k in ("prompt_ids", "chosen_ids", "rejected_ids")}
                for row in rows
            ]
        (a, a_live), (b, b_live) = (
            joined(rows, s, slice(None) if wrong else part) for s in ("chosen_ids", "rejected_ids")
        )
        return pairs(a + b, a_live + b_live)

    return collate


@breaks("pairs-aligned", "preference")
def a_key_for_each_side(wrong=False):
    sides = {
        "chosen": "rejected_ids" if wrong else "chosen_ids",
        "rejected": "chosen_ids" if wrong else "rejected_ids",
    }
    return lambda rows: {
        f"{key}_{side}": value
        for side, source in sides.items()
        for key, value in pairs(*joined(rows, source)).items()
    }


@breaks("fields-aligned", "preference")
def a_separate_prompt_padded_left(wrong=False):
    def collate(rows):
        batch = {}
        for part in ("prompt", "chosen", "rejected"):
            ids, left = column(rows, f"{part}_ids"), part == "prompt"
            batch[f"{part}_input_ids"] = pad(ids, 0, left)
            batch[f"{part}_attention_mask"] = pad(
                [[1] * len(r) for r in ids], 0, left and not wrong
            )
        return batch

    return collate


@breaks("pairs-aligned", "preference")
def nested_and_shifted_sides(wrong=False):
    def side(rows, key):
        ids, live = joined(rows, key)
        shifted = {
            "labels": pad([r[1:] for r in ids], 0),
            "loss_mask": pad([r[1:] for r in live], 0),
        }
        return {"tokens": pad([row[:-1] for row in ids], 0)} | shifted

    return lambda rows: {
        "chosen": side(rows, "chosen_ids"),
        "rejected": side(rows[::-1] if wrong else rows, "rejected_ids"),
    }
