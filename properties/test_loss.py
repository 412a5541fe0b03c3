"""The loss: clauses 6 and 7.

The model is a table of logits for each token, so the right loss is one look-up for each target.
"""

import tempfile
from functools import cache
from statistics import fmean

import pytest
import torch
import transformers
from hypothesis import assume, given
from hypothesis import strategies as st
from transformers.loss.loss_utils import ForCausalLMLoss

from seqcheck import reference
from seqcheck.strategies import sft_rows

from .batches import IGNORE, known_fault, on, wanted_predictions
from .collators import VOCABULARY, tiny_model

LOGITS = 3 * torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
LOSSES = -LOGITS.log_softmax(-1)


def mean_loss(rows):
    return fmean(LOSSES[token, target].item() for token, target in wanted_predictions(rows))


def micro_batches(rows, size):
    return [
        reference.collate_sft(rows[at : at + size], return_tensors="pt")
        for at in range(0, len(rows), size)
    ]


def reference_loss(step, loss="token_mean"):
    total = 0.0
    for batch, weights in zip(step, reference.loss_weights(step, loss=loss), strict=True):
        targets = reference.shift_labels(batch)["shift_labels"].clamp(min=0)
        total += (weights * LOSSES[batch["input_ids"], targets].numpy()).sum()
    return total


@cache
def trainer():
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to=[])
        return transformers.Trainer(tiny_model(), arguments)


def transformers_loss(step):
    """Trainer counts the step's targets, and the models' loss function divides by that count."""
    step, count = trainer().get_batch_samples(iter(step), len(step), torch.device("cpu"))
    return sum(
        ForCausalLMLoss(
            LOGITS[batch["input_ids"]],
            batch["labels"],
            VOCABULARY,
            num_items_in_batch=count,
            shift_labels=batch.get("shift_labels"),
        ).item()
        for batch in step
    )


STEP_LOSSES = {"reference": reference_loss, "transformers": transformers_loss}


@on("loss", STEP_LOSSES)
@given(rows=sft_rows(), shifted=st.booleans())
def test_labels_are_shifted_exactly_once(loss, rows, shifted):
    """Whether the loss shifts them, or the batch brings `shift_labels` beside its `labels`."""
    assume(wanted_predictions(rows))
    (batch,) = micro_batches(rows, len(rows))
    if shifted:
        batch |= reference.shift_labels(batch)
    assert loss([batch]) == pytest.approx(mean_loss(rows), rel=1e-5)


@on("loss", STEP_LOSSES)
@given(rows=sft_rows(), size=st.integers(1, 4))
def test_every_target_of_a_step_weighs_the_same(loss, rows, size):
    """So gradient accumulation changes nothing. A mean of micro-batch means would."""
    assume(wanted_predictions(rows))
    assert loss(micro_batches(rows, size)) == pytest.approx(mean_loss(rows), rel=1e-5)


@given(rows=sft_rows())
def test_under_batch_mean_every_micro_batch_weighs_the_same(rows):
    means = [mean_loss([row]) if wanted_predictions([row]) else 0 for row in rows]
    loss = reference_loss(micro_batches(rows, 1), "batch_mean")
    assert loss == pytest.approx(fmean(means), rel=1e-5)


@on("loss", STEP_LOSSES, transformers=known_fault("It divides 0 by 0 targets, which gives NaN."))
@given(rows=sft_rows(), size=st.integers(1, 4))
def test_a_step_with_no_target_has_a_loss_of_zero(loss, rows, size):
    prompts = [row | {"labels": [IGNORE] * len(row["labels"])} for row in rows]
    assert loss(micro_batches(prompts, size)) == 0
