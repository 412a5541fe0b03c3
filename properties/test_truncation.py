"""Truncation: clause 1, and what clause 4 says of it."""

import tempfile

import datasets
import trl
from hypothesis import given
from hypothesis import strategies as st
from trl.trainer.dpo_trainer import DataCollatorForPreference

from seqcheck import reference
from seqcheck.strategies import preference_rows, sft_rows

from .batches import long, max_lengths, on, predictions, unpadded, wanted_predictions
from .collators import tiny_model, tokenizer

modes = st.sampled_from(["keep_start", "keep_end"])


def kept(max_length, mode):
    return slice(max_length) if mode == "keep_start" else slice(-max_length, None)


def reference_sft(rows, max_length, mode):
    batch = reference.collate_sft(rows, max_length=max_length, truncation_mode=mode)
    return unpadded(batch), unpadded(batch, "labels")


def trl_sft(rows, max_length, mode):
    """SFTTrainer truncates as it prepares its dataset, and drops rows that have no label left."""
    with tempfile.TemporaryDirectory() as folder:
        config = trl.SFTConfig(
            folder, max_length=max_length, truncation_mode=mode, use_cpu=True, bf16=False
        )
        dataset = datasets.Dataset.from_list(rows)
        trainer = trl.SFTTrainer(
            tiny_model(), config, train_dataset=dataset, processing_class=tokenizer()
        )
    return list(trainer.train_dataset["input_ids"]), list(trainer.train_dataset["labels"])


def reference_pairs(rows, max_length, mode):
    return reference.collate_preference(
        rows, max_length=max_length, truncation_mode=mode, return_tensors="pt"
    )


def trl_pairs(rows, max_length, mode):
    return DataCollatorForPreference(0, max_length=max_length, truncation_mode=mode)(rows)


SFT = {"reference": reference_sft, "trl": trl_sft}
PAIRS = {"reference": reference_pairs, "trl": trl_pairs}


@on("truncate", SFT, trl=long)
@given(rows=sft_rows(), max_length=max_lengths, mode=modes)
def test_each_example_keeps_its_own_start_or_end(truncate, rows, max_length, mode):
    """Cutting the end of a padded batch would keep a short row's padding, and lose its tokens."""
    ids, _ = truncate([{"input_ids": row["input_ids"]} for row in rows], max_length, mode)
    assert ids == [row["input_ids"][kept(max_length, mode)] for row in rows]


@on("truncate", SFT, trl=long)
@given(rows=sft_rows(), max_length=max_lengths, mode=modes)
def test_labels_are_cut_with_their_tokens(truncate, rows, max_length, mode):
    cut = [{key: values[kept(max_length, mode)] for key, values in row.items()} for row in rows]
    assert predictions(*truncate(rows, max_length, mode)) == wanted_predictions(cut)


@on("collate", PAIRS)
@given(rows=preference_rows(), max_length=max_lengths, mode=modes)
def test_prompt_and_completion_are_joined_and_then_cut(collate, rows, max_length, mode):
    whole = [r["prompt_ids"] + r[side] for side in ("chosen_ids", "rejected_ids") for r in rows]
    batch = collate(rows, max_length, mode)
    assert unpadded(batch) == [ids[kept(max_length, mode)] for ids in whole]


@on("collate", PAIRS)
@given(rows=preference_rows(max_tokens=40), max_length=max_lengths, mode=modes)
def test_max_length_bounds_the_memory_of_a_batch(collate, rows, max_length, mode):
    """A batch that is padded and then sliced has the right shape, and the whole allocation."""
    for field in collate(rows, max_length, mode).values():
        elements = field.untyped_storage().nbytes() // field.element_size()
        assert elements <= 2 * len(rows) * max_length
