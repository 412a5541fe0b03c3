"""axolotl's collators and its context-parallel splitter, as seqcheck targets.

    pip install --no-deps --target .downstream -r examples/downstream/requirements.txt
    PYTHONPATH=.downstream seqcheck check examples/downstream/axolotl_targets.py:multipack

Each is given the rows and the arguments that axolotl's own trainer builders give it.
"""

from axolotl.utils import collators
from axolotl.utils.ctx_managers.sequence_parallel import apply_sequence_parallelism
from torch.nn.functional import pad
from trl import DPOTrainer

import seqcheck


def tokenised(row):
    return row | {"attention_mask": [1] * len(row["input_ids"])}


def for_packing(row):
    length = len(row["input_ids"])
    return tokenised(row) | {"position_ids": list(range(length)), "length": length}


def first_label_masked(row):
    """The workaround for a target that crosses from one packed example to the next."""
    return for_packing(row) | {"labels": [-100, *row["labels"][1:]][: len(row["labels"])]}


def _padded(tokenizer, pad_to_multiple_of=None, padding_side="right"):
    # axolotl pads on the left for Mistral models under flash attention, without packing.
    tokenizer.padding_side = padding_side
    return collators.DataCollatorForSeq2Seq(tokenizer, pad_to_multiple_of=pad_to_multiple_of)


def _multipack(tokenizer, pad_to_multiple_of=None, numbered_mask=True):
    if numbered_mask:
        collator = collators.V2BatchSamplerDataCollatorForSeq2Seq
    else:
        collator = collators.BatchSamplerDataCollatorForSeq2Seq
    return collator(tokenizer, pad_to_multiple_of=pad_to_multiple_of)


padded = seqcheck.Target(_padded, prepare=tokenised, options={"padding_side": ["right", "left"]})
multipack = seqcheck.Target(
    _multipack, prepare=for_packing, options={"numbered_mask": [True, False]}
)
multipack_masked = seqcheck.Target(
    _multipack, prepare=first_label_masked, options=multipack.options
)


def _split(batch, rank, world_size):
    return apply_sequence_parallelism(batch, rank, world_size, 1, ring_attn_func=None)


def _split_shifted(batch, rank, world_size):
    """The workaround. The splitter pads every key but `labels` with 0, so pad before it does."""
    spare = -batch["input_ids"].shape[1] % world_size
    batch = {
        key: pad(value, (0, spare), value=-100 if key == "labels" else 0)
        for key, value in batch.items()
    }
    batch["shift_labels"] = pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return _split(batch, rank, world_size)


split = seqcheck.Target(_split, kind="sharder", options={"any_width": [False, True]})
split_shifted = seqcheck.Target(_split_shifted, kind="sharder", options=split.options)


class PaddedDPOTrainer(DPOTrainer):
    """TRL's trainer with the collator that axolotl gives it when `pad_to_multiple_of` is set."""

    def __init__(self, *args, **kwargs):
        tokenizer = getattr(kwargs["processing_class"], "tokenizer", kwargs["processing_class"])
        kwargs["data_collator"] = collators.AxolotlDPODataCollatorWithPadding(
            pad_token_id=tokenizer.pad_token_id, pad_to_multiple_of=8
        )
        super().__init__(*args, **kwargs)
