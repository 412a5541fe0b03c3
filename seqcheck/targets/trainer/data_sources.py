"""The ways in which users hand rows to a trainer. `seqcheck script` pastes all of this."""

from functools import partial
from typing import Any


def dataset_of(rows: list[dict[str, Any]], storage: str, folder: str, writes: bool) -> Any:
    """Return the rows as a dataset in `memory`, in Arrow `files`, or behind a `transform`.

    `writes` is true on one of the ranks that share the folder.
    """
    import datasets
    import torch.distributed as dist

    if storage == "transform":
        stored = [{key: backwards(cell) for key, cell in row.items()} for row in rows]
        return datasets.Dataset.from_list(stored).with_transform(partial(restored, [*rows[0]]))
    dataset = datasets.Dataset.from_list(rows)
    if storage == "memory":
        return dataset
    if writes:
        dataset.save_to_disk(f"{folder}/rows")
    if dist.is_initialized():
        dist.barrier()
    return datasets.load_from_disk(f"{folder}/rows")


def backwards(cell: Any) -> Any:
    if isinstance(cell, str):
        return " ".join(cell.split(" ")[::-1])
    return cell[::-1] if isinstance(cell, list) else cell


def restored(columns: list[str], batch: dict[str, list[Any]]) -> dict[str, list[Any]]:
    """Undo `backwards` in the named columns. The result is the case's rows only if the trainer
    applies this transform exactly once."""
    return batch | {key: [*map(backwards, batch[key])] for key in columns if key in batch}
