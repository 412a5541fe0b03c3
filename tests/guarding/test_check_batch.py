"""`check_batch` on batches whose tokens repeat, as real ones do."""

import inspect
import re

import numpy as np
import pytest
import torch
from batches import X, padded
from collators import TWINS
from hypothesis import given
from hypothesis import strategies as st
from verdicts import rules

import seqcheck
from seqcheck import Layout, Policy, reference
from seqcheck.tiny.models import tiny_model

EOS = 1
ROWS = [
    {"input_ids": [9001, 9002, 9003, EOS], "labels": [9001, 9002, 9003, EOS]},
    {
        "input_ids": [9002, 9004, 9002, 9005, 9001, EOS],
        "labels": [9002, 9004, 9002, 9005, 9001, EOS],
    },
    {"input_ids": [9003, 9003, 9001, 9002, EOS], "labels": [X, X, 9001, 9002, EOS]},
]
# The roles of these collators' keys are worked out only by tracing.
NEED_A_TRACE = {"own_key_names", "a_key_for_each_side", "nested_and_shifted_sides"}


@st.composite
def rows_of_few_tokens(draw):
    rows = []
    for body in draw(st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=7), min_size=1)):
        ids, prompt = [*body, EOS], draw(st.integers(0, len(body)))
        rows.append(
            {"input_ids": ids, "labels": [X] * prompt + ids[prompt:]}
            | {"prompt_ids": body, "chosen_ids": ids[prompt:], "rejected_ids": [3, EOS]}
        )
    return rows


def collator(name, **more):
    factory = TWINS[name][0]
    known = {"pad_token_id": EOS, "eos_token_id": EOS, "max_length": 8, "pad_to_multiple_of": 4}
    known["truncation_mode"] = "keep_start"
    wanted = inspect.signature(factory).parameters
    return factory(**{key: value for key, value in known.items() if key in wanted}, **more)


def findings(batch, **options):
    report = seqcheck.check_batch(batch, **options)
    return {result.rule for result in report.results if result.is_finding}


@given(rows_of_few_tokens())
def test_no_convention_raises_an_alarm(rows):
    for name in TWINS.keys() - NEED_A_TRACE:
        assert (name, findings(collator(name)(rows))) == (name, set())


@given(
    rows_of_few_tokens(), st.sampled_from(["zigzag", "contiguous", "per_document"]), st.booleans()
)
def test_no_shard_raises_an_alarm(rows, cut, flat):
    layout, flat = Layout(cp=2, sp=2), flat or cut == "per_document"
    batch = reference.collate_sft(
        [{key: row[key] for key in ("input_ids", "labels")} for row in rows],
        padding_free=flat,
        pad_token_id=EOS,
        pad_to_multiple_of=8,
        pad_documents_to_multiple_of=8 if cut == "per_document" else None,
    )
    assert findings(batch) == set()
    for rank in range(layout.world_size):
        assert findings(reference.shard(batch, layout, rank, cut=cut)) == set()


@pytest.mark.parametrize(
    ("name", "rule"),
    [
        ("lists_padded_right", "padding-unsupervised"),
        ("numpy_padded_left", "padding-unsupervised"),
        ("shift_labels", "shift-exactly-once"),
        ("padding_positions_zeros", "positions-correct"),
        ("position_resets", "no-cross-document-target"),
        ("padding_as_nothing", "no-cross-document-target"),
        ("max_seqlen", "boundaries-consistent"),
        ("any_pad_id", "one-terminator"),
    ],
)
def test_a_wrong_twin_is_caught_and_no_token_is_named(name, rule):
    report = seqcheck.check_batch(collator(name, wrong=True)(ROWS))
    assert rule in rules(report, "failed") | rules(report, "warned")
    assert not re.search(r"900\d", repr(report))


def flat(**changes):
    return reference.collate_sft(ROWS, padding_free=True, return_tensors="pt") | changes


@pytest.mark.parametrize(
    ("batch", "options", "rule"),
    [
        (flat(labels=flat()["labels"][:, 1:]), {}, "fields-aligned"),
        (flat(position_ids=flat()["position_ids"].float()), {}, "fields-aligned"),
        (flat(labels=flat()["labels"].clamp(min=-1)), {}, "fields-aligned"),
        ({"input_ids": [[5, 6], [7]]}, {}, "fields-aligned"),
        (flat(), {"policy": Policy(max_length=5)}, "length-bounded"),
        (padded(ROWS), {"policy": Policy(max_length=5)}, "length-bounded"),
        (
            {key: np.array(value)[:, :4] for key, value in padded(ROWS).items()},
            {"policy": Policy(max_length=4)},
            "length-bounded",
        ),
        (flat(), {"policy": Policy(pad_to_multiple_of=4)}, "length-divisible"),
        (flat(position_ids=torch.arange(15)[None]), {}, "boundaries-consistent"),
        (flat(cu_seq_lens_q=torch.tensor([0, 4, 10])), {}, "boundaries-consistent"),
        (padded([ROWS[0], ROWS[1] | {"labels": [X] * 6}]), {}, "has-supervision"),
        (
            {"input_ids": [[5, 6, 0, 0]], "labels": [[5, 6, 0, 0]]},
            {"pad_token_id": 0},
            "padding-unsupervised",
        ),
        (
            {"input_ids": [[5, 6, 7, 8]], "shift_labels": [[5, 6, 7, 8]]},
            {"sharded": True},
            "shift-exactly-once",
        ),
        (flat(attention_mask=torch.ones(1, 15, dtype=torch.long)), {}, "documents-isolated"),
        (flat(use_cache=True), {}, "documents-isolated"),
    ],
)
def test_each_rule_can_fail(batch, options, rule):
    assert rule in findings(batch, **options)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("mask", [False, True])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_leak_is_reported_exactly_when_the_model_leaks(attention, cache, mask, checkpointing):
    model = tiny_model(attention=attention).train()
    model.config.use_cache = cache
    if checkpointing:
        model.activation_checkpointing_enable()
    ids = torch.arange(20, 26)[None]
    batch = {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]])}
    batch["labels"] = ids.masked_fill(batch["position_ids"] == 0, X)
    if mask:
        batch["attention_mask"] = torch.ones_like(ids)
    leaks = not torch.allclose(model(**batch).logits[:, 3:], model(ids[:, 3:]).logits, atol=1e-3)
    assert findings(batch, model=model) == ({"documents-isolated"} if leaks else set())


@pytest.mark.parametrize(("batch", "says"), [([1], "not a list"), ({"x": 1}, "only x")])
def test_what_is_no_batch_is_refused(batch, says):
    with pytest.raises(seqcheck.CannotCheck, match=says):
        seqcheck.check_batch(batch)


def test_the_ignore_index_is_no_token_and_a_mask_does_not_excuse_a_run_of_trained_pads():
    def failures(ids):
        batch = {"input_ids": [ids], "labels": [ids], "attention_mask": [[1] * len(ids)]}
        return {r.rule for r in seqcheck.check_batch(batch, pad_token_id=0).failures}

    assert failures([5, 6, 0, 7, 0]) == set()
    assert failures([5, 6, 0, 0, 0]) == {"padding-unsupervised"}
    assert failures([5, 6, -100]) == {"fields-aligned"}
