"""Megatron's real datasets, over a case's tokens."""

import json
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core.datasets.blended_dataset import BlendedDataset
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder
from megatron.core.datasets.utils import Split

from seqcheck.trace.rows import Row
from seqcheck.trace.vocabulary import EOS, IGNORE, PAD

Conversation = list[dict[str, str]]
GPT_SETTINGS = {field.name for field in fields(GPTDatasetConfig)}


class _Tokenizer:
    """What the datasets ask of a tokenizer. A message's text is its token ids."""

    eod = eos = EOS
    vocab_size = 1 << 30

    def __init__(self, pad: int | None) -> None:
        self.unique_identifiers = {"class": "seqcheck"}
        if pad is not None:
            self.pad = pad

    def tokenize_conversation(self, conversation: Conversation, **_: Any) -> tuple[Any, Any]:
        parts = [np.array(message["content"].split(), np.int64) for message in conversation]
        live = np.repeat(
            [message["role"] == "assistant" for message in conversation], list(map(len, parts))
        )
        live[:1] = False  # A real template opens with a header, which is never a target.
        tokens = np.concatenate(parts)
        return tokens, np.where(live, tokens, IGNORE)


def _config(kind: Any, length: int, pad: int | None, **settings: Any) -> Any:
    plain = dict.fromkeys(
        ("reset_position_ids", "reset_attention_mask", "eod_mask_loss", "create_attention_mask"),
        False,
    )
    names = {field.name for field in fields(kind)}
    given = {name: value for name, value in (plain | settings).items() if name in names}
    # With no blend named, no index is cached, so ranks share nothing on disk.
    return kind(random_seed=1, sequence_length=length, tokenizer=_Tokenizer(pad), **given)


def gpt(
    rows: list[Row],
    folder: Path,
    length: int,
    samples: int | None,
    *,
    pad: int | None = None,
    **settings: Any,
) -> Any:
    """A training split of so many samples; or, with None, one pass with a padded last sample."""
    builder = IndexedDatasetBuilder(str(folder / "data.bin"), dtype=np.int32)
    for row in rows:
        builder.add_item(torch.tensor(row["input_ids"]))
        builder.end_document()
    builder.finalize(str(folder / "data.idx"))
    prefix, split = str(folder / "data"), Split.train if samples else Split.valid
    config = _config(
        GPTDatasetConfig,
        length,
        pad,
        drop_last_partial_validation_sequence=False,
        **settings,
    )
    return GPTDataset(
        IndexedDataset(prefix), prefix, np.arange(len(rows), dtype=np.int32), samples, split, config
    )


def sft_module() -> Any:
    """None before 0.17.0, whose wheels are the first to hold megatron.training."""
    try:
        return import_module("megatron.training.datasets.sft_dataset")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        return None


def sft(
    packs: list[list[Row]], folder: Path | None, length: int, *, pad: int = PAD, **settings: Any
) -> Any:
    """One sample for each pack, read from a JSONL file in the folder if there is one."""
    module = sft_module()
    config = _config(getattr(module, "SFTDatasetConfig", GPTDatasetConfig), length, pad, **settings)
    lines: Any = [[message for row in pack for message in _conversation(row)] for pack in packs]
    path = None
    if folder:
        path = folder / "data.jsonl"
        path.write_text("".join(json.dumps({"messages": line}) + "\n" for line in lines))
        lines = module.SFTDataset.build_low_level_dataset(str(path), config)
    return module.SFTDataset(
        lines, path and str(path), np.arange(len(packs)), len(packs), Split.train, config
    )


def _conversation(row: Row) -> Conversation:
    """A system message, which marks where a conversation starts, then a message for each turn."""
    live = np.array(row["labels"]) != IGNORE
    edges = np.flatnonzero(np.diff(live)) + 1
    turns = zip(np.split(np.array(row["input_ids"]), edges), live[np.r_[0, edges]], strict=True)
    return [{"role": "system", "content": ""}] + [
        {"role": "assistant" if trained else "user", "content": " ".join(map(str, tokens.tolist()))}
        for tokens, trained in turns
    ]


def blended(dataset: Any) -> Any:
    """As with several data paths. Each sample then carries a `dataset_id`."""
    return BlendedDataset([dataset], [1.0], len(dataset), dataset.config)


def collated(dataset: Any, indices: range) -> dict[str, Any]:
    batch: dict[str, Any] = torch.utils.data.default_collate([dataset[index] for index in indices])
    return batch
