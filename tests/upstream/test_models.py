"""Each alarm in results/models.md, with transformers alone. Only tiny sizes are seqcheck's."""

import inspect
import re
from itertools import pairwise
from pathlib import Path

import pytest
import torch
import transformers
from torch.nn import functional

from seqcheck.tiny.architectures import shrunk
from seqcheck.tiny.models import model_of

pytestmark = pytest.mark.long
TABLE = (Path(__file__).parents[2] / "results/models.md").read_text().partition("## The table")[2]
HEADER, _, *ROWS = (
    [cell.strip() for cell in line.split("|")[1:-1]]
    for line in TABLE.splitlines()
    if line.count("|") > 5
)
FIRST, OTHER, SECOND = [20, 21, 22, 23, 24], [40, 41, 42, 43, 44], [30, 31, 32]
FLAGS = {
    "Positions": {},
    "+ `cu_seq_lens`": {"return_flash_attn_kwargs": True},
    "+ `seq_idx`": {"return_seq_idx": True},
    "All": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
}
FLAGS |= {"Flash, positions": FLAGS["Positions"], "Flash, all": FLAGS["All"]}


def alarms(cause):
    return pytest.mark.parametrize(
        ("model_type", "column"),
        [
            (model_type, column)
            for row in ROWS
            for column, cell in zip(HEADER, row, strict=True)
            if cell == f"**{cause}**"
            for model_type in row[0].split(", ")
        ],
    )


def build(model_type):
    torch.manual_seed(1)
    model = model_of(shrunk(model_type))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def differ(one, other):
    return (one - other).abs().max() > 1e-3 * other.std()


def varlen_attention(module, query, key, value, mask, scaling=None, **given):
    """Like flash attention, it gets no mask, and keeps documents apart if it is told of them."""
    edges = [0, query.shape[2]]
    if given.get("cu_seq_lens_q") is not None:
        edges = given["cu_seq_lens_q"].tolist()
    elif given.get("position_ids") is not None:
        edges = [*(given["position_ids"][0] == 0).nonzero().flatten().tolist(), edges[1]]
    parts = [
        functional.scaled_dot_product_attention(
            *(x[:, :, start:end] for x in (query, key, value)),
            is_causal=True,
            scale=scaling,
            enable_gqa=True,
        )
        for start, end in pairwise(edges)
    ]
    return torch.cat(parts, 2).transpose(1, 2).contiguous(), None


transformers.AttentionInterface.register("varlen", varlen_attention)


def leaks(model_type, column):
    model = build(model_type)
    if column.startswith("Flash"):
        model.config._attn_implementation = "varlen"
    collate = transformers.DataCollatorWithFlattening(**FLAGS[column])

    def second_after(first):
        batch = collate([{"input_ids": first}, {"input_ids": SECOND}])
        del batch["labels"]
        return model(**batch, use_cache=False).logits[0, len(first) :]

    return differ(second_after(FIRST), second_after(OTHER))


def padded(side):
    def pad(row, fill):
        more = [fill] * (len(FIRST) - len(row))
        return more + row if side == "left" else row + more

    rows = (FIRST, SECOND)
    return {
        "input_ids": torch.tensor([pad(row, 0) for row in rows]),
        "attention_mask": torch.tensor([pad([1] * len(row), 0) for row in rows]),
        "labels": torch.tensor([pad(row, -100) for row in rows]),
    }


def next_token_loss(model, batch, shift=1):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    logits, labels = logits[:, : len(FIRST) - shift], batch["labels"][:, shift:]
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def test_every_kind_of_alarm_in_the_table_has_a_test_here():
    covered = {"leak", "padding", "sees ahead", "unshifted", "miscounted", "crash"}
    covered |= {"offset", "count ignored"}
    assert set(re.findall(r"\*\*(.*?)\*\*", TABLE)) == covered


@pytest.mark.parametrize("column", FLAGS)
def test_llama_does_not_leak_by_this_measure(column):
    assert not leaks("llama", column)


@alarms("leak")
def test_a_packed_document_depends_on_the_one_before(model_type, column):
    assert leaks(model_type, column)


@alarms("offset")
def test_a_packed_document_differs_from_itself_alone(model_type, column):
    model = build(model_type)
    collate = transformers.DataCollatorWithFlattening(**FLAGS[column])

    def second_after(*earlier):
        batch = collate([{"input_ids": ids} for ids in (*earlier, SECOND)])
        del batch["labels"]
        return model(**batch, use_cache=False).logits[0, -len(SECOND) :]

    assert differ(second_after(FIRST), second_after())


@alarms("padding")
def test_masked_padding_changes_real_logits(model_type, column):
    model, batch = build(model_type), padded(column.split()[0].lower())
    del batch["labels"]
    mask = batch["attention_mask"]
    if "position_ids" in inspect.signature(model.forward).parameters and column == "Left padding":
        batch["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    alone = model(torch.tensor([SECOND]), attention_mask=torch.ones(1, 3, dtype=torch.long)).logits
    assert differ(model(**batch).logits[1, mask[1] == 1], alone[0])


@alarms("sees ahead")
def test_a_later_token_changes_earlier_logits(model_type, column):
    model = build(model_type)
    one, other = (model(torch.tensor([[*SECOND, last]])).logits[0, :3] for last in (50, 51))
    assert differ(one, other)


@alarms("unshifted")
def test_the_loss_scores_each_token_against_itself(model_type, column):
    model, batch = build(model_type), padded("right")
    loss = model(**batch).loss
    assert loss.isclose(next_token_loss(model, batch, shift=0))
    assert not loss.isclose(next_token_loss(model, batch))


def trainers_loss(model, batch, steps, folder):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        max_steps=1,
        per_device_train_batch_size=2 // steps,
        gradient_accumulation_steps=steps,
        save_strategy="no",
    )
    rows = [{key: value[row] for key, value in batch.items()} for row in range(2)]
    return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss


@alarms("miscounted")
def test_the_trainer_counts_first_labels(model_type, column, tmp_path):
    model, batch = build(model_type), padded("right")
    due = next_token_loss(model, batch).item()
    loss = trainers_loss(model, batch, 1 if column == "Loss" else 2, tmp_path)
    assert loss == pytest.approx(due * 6 / 8, rel=1e-4)


@alarms("count ignored")
def test_the_trainer_adds_up_the_means_of_micro_batches(model_type, column, tmp_path):
    model, batch = build(model_type), padded("right")
    rows = [{key: value[row : row + 1] for key, value in batch.items()} for row in range(2)]
    means = [next_token_loss(model, row).item() for row in rows]
    assert trainers_loss(model, batch, 2, tmp_path) == pytest.approx(sum(means), rel=1e-4)


@alarms("crash")
def test_a_padded_batch_crashes(model_type, column):
    model, batch = build(model_type), padded("left" if column == "Left padding" else "right")
    if not column.startswith("Loss"):
        del batch["labels"]
    with pytest.raises((RuntimeError, ValueError), match=r"broadcast shape|batch_size \(0\)"):
        model(**batch)
