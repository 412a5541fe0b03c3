"""The code that the stored files beside this one are about. Each function has a fault."""

import seqcheck


def flattens(rows):
    """Leaves each document's first label in place."""
    return {
        "input_ids": [[token for row in rows for token in row["input_ids"]]],
        "labels": [[label for row in rows for label in row["labels"]]],
        "position_ids": [[at for row in rows for at in range(len(row["input_ids"]))]],
    }


def masks_one_prompt(rows):
    """Trains on everything after the first target, a second turn's prompt included."""
    trained = []
    for row in rows:
        ids = row["input_ids"]
        first = next((at for at, label in enumerate(row["labels"]) if label != -100), len(ids))
        trained.append({"input_ids": ids, "labels": [-100] * first + ids[first:]})
    return seqcheck.reference.collate_sft(trained)


def swaps_sides(rows):
    swapped = [
        row | {"chosen_ids": row["rejected_ids"], "rejected_ids": row["chosen_ids"]} for row in rows
    ]
    return seqcheck.reference.collate_preference(swapped)


def takes_256_rows(rows):
    return seqcheck.reference.collate_sft(rows[:256])


def cuts_before_shifting(batch, rank, world_size):
    return {key: value.chunk(world_size, 1)[rank] for key, value in batch.items()}


pairs = seqcheck.Target(swaps_sides, kind="preference")
sharder = seqcheck.Target(cuts_before_shifting, kind="sharder", layouts=["cp=2"])
