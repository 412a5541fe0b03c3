"""Collators in other people's spellings need no adapter, and are still judged."""

from collections import namedtuple
from dataclasses import make_dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from batches import X, column, counts, cut, flat, joined, lengths, pad, padded, tensors
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import CannotCheck, Case, Example
from seqcheck.targets.catalogue import user_driver
from seqcheck.targets.driver import Job

check = partial(seqcheck.check, isolate=False, max_examples=20, settings={})
STYLES = {}


def style(rule, kind="sft"):
    """`collate(rows, wrong=False)` is correct, and breaks the rule if it is `wrong`."""
    return lambda collate: STYLES.setdefault(collate.__name__, (collate, rule, kind))[0]


def labelled(rows, wrong):
    """A padded batch. The wrong one trains on prompts."""
    batch = tensors(padded(rows))
    return batch | ({"labels": torch.tensor(pad(column(rows, "input_ids"), X))} if wrong else {})


def renamed(ids, labels):
    return [{"input_ids": a, "labels": b} for a, b in zip(ids, labels, strict=True)]


def prompt_lengths(rows):
    return [sum(label == X for label in row["labels"]) for row in rows]


@style("supervision-exact")
def a_tuple_in_any_order(rows, wrong=False):
    return tuple(labelled(rows, wrong).values())[::-1]


@style("supervision-exact")
def a_named_tuple(rows, wrong=False):
    return namedtuple("Batch", "x y keep")(*labelled(rows, wrong).values())


@style("supervision-exact")
def a_dataclass(rows, wrong=False):
    batch = labelled(rows, wrong)
    return make_dataclass("Batch", batch)(**batch)


@style("supervision-exact")
def inputs_beside_labels(rows, wrong=False):
    ids, labels, _ = labelled(rows, wrong).values()
    return {"input": ids[:, :-1].clone()}, labels[:, 1:].clone()


@style("shift-exactly-once")
def a_shifted_pair(rows, wrong=False):
    ids, labels, _ = labelled(rows, False).values()
    return ids[:, : -1 - wrong].clone(), labels[:, 1 + wrong :].clone()


@style("supervision-exact")
def tokens_with_unshifted_labels(rows, wrong=False):
    ids, labels, _ = labelled(rows, wrong).values()
    return {"tokens": ids, "labels": labels}


@style("positions-correct")
def positions_in_a_tuple(rows, wrong=False):
    batch = tensors(flat(rows) | {"positions": [counts(lengths(rows), 5 * wrong)]})
    return tuple(batch.values())


@style("positions-correct")
def input_pos(rows, wrong=False):
    return flat(rows) | {"input_pos": [counts(lengths(rows), 20 * wrong)]}


@style("boundaries-consistent")
def document_lengths(rows, wrong=False):
    return flat(rows) | {"seq_lens": sorted(lengths(rows)) if wrong else lengths(rows)}


@style("supervision-exact")
def a_prompt_length_beside_the_ids(rows, wrong=False):
    return {
        "input_ids": pad(column(rows, "input_ids"), 0, left=True),
        "lengths": lengths(rows),
        "prompt_lens": [length + wrong for length in prompt_lengths(rows)],
    }


@style("fields-aligned")
def a_padding_mask(rows, wrong=False):
    ids, labels, mask = labelled(rows, False).values()
    is_short = wrong and len(rows) > 2
    return {"input_ids": ids, "labels": labels, "padding_mask": mask.roll(int(is_short), 1) == 0}


@style("supervision-exact")
def rows_with_other_keys(rows, wrong=False):
    ids = column(rows, "tokens")
    live = [np.roll(row["loss_mask"], wrong) for row in rows]
    return padded(renamed(ids, [np.where(m, i, X) for i, m in zip(ids, live, strict=True)]))


@style("supervision-exact")
def rows_with_a_prompt_and_a_response(rows, wrong=False):
    ids = [[*row["prompt_ids"], *row["response_ids"]] for row in rows]
    labels = [[X] * len(row["prompt_ids"]) + list(row["response_ids"]) for row in rows]
    return padded(renamed(ids, ids if wrong else labels))


@style("padding-unsupervised")
def rows_of_tensors(rows, wrong=False):
    stack = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    return {
        "input_ids": stack([row["input_ids"] for row in rows]),
        "labels": stack([row["labels"] for row in rows], padding_value=0 if wrong else X),
    }


@style("supervision-exact")
def rows_with_attributes(rows, wrong=False):
    return SimpleNamespace(**labelled([vars(row) for row in rows if row.labels is not None], wrong))


@style("tokens-conserved")
def rows_as_tuples(rows, wrong=False):
    rows = [{"input_ids": ids[:], "labels": [int(t) for t in labels]} for ids, labels in rows]
    return padded(rows[:4] if wrong else rows)


@style("pairs-aligned", "preference")
def sides_in_a_tuple(rows, wrong=False):
    sides = [joined(rows, key) for key in ("chosen_ids", "rejected_ids")]
    return tuple(
        torch.tensor(pad(part, 0)) for side in sides[:: -1 if wrong else 1] for part in side
    )


@style("pairs-aligned", "preference")
def sides_under_their_bare_names(rows, wrong=False):
    order = {"chosen": rows, "rejected": rows[:: -1 if wrong else 1]}
    return {side: pad(joined(own, f"{side}_ids")[0], 0) for side, own in order.items()}


@style("padding-unsupervised")
def another_ignore_index(rows, ignore_index=-1, wrong=False):
    labels = pad(column(rows, "labels"), X if wrong else ignore_index)
    return {"input_ids": pad(column(rows, "input_ids"), 0), "labels": labels}


@style("pairs-aligned", "preference")
def rows_with_whole_sides(rows, wrong=False):
    def side(name):
        return renamed(column(rows, f"{name}_input_ids"), column(rows, f"{name}_labels"))

    return padded(side("chosen") + side("rejected")[:: -1 if wrong else 1])


@style("supervision-exact")
def a_limit_of_another_name(rows, cutoff_len=1 << 20, wrong=False):
    return labelled(cut(rows, slice(cutoff_len)), wrong and cutoff_len < 100)


@style("pad-id-irrelevant")
def shifts_after_padding(rows, padding_idx, wrong=False):
    ids, labels, _ = tensors(padded(rows, padding_idx)).values()
    live = (labels != X) & ~(wrong & (ids == padding_idx))
    return {"tokens": ids[:, :-1].clone(), "labels": ids[:, 1:].clone(), "loss_mask": live[:, 1:]}


@pytest.mark.parametrize("name", STYLES)
def test_a_style_passes(name):
    collate, rule, kind = STYLES[name]
    report = check(collate, kind=kind)
    assert_clean(report, may_warn=["no-crash", "has-supervision", "fields-aligned"])
    assert rule in rules(report, "passed")


@pytest.mark.long
@pytest.mark.parametrize("name", STYLES)
def test_its_wrong_twin_is_caught(name):
    collate, rule, kind = STYLES[name]
    assert rule in rules(check(collate, kind=kind, settings={"wrong": True}), "failed")


def test_the_result_says_how_it_was_read(cli, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def collate(rows, max_seq_len=9):\n"
        "    return {key: [rows[0][key][:max_seq_len]] for key in ('tokens', 'labels')}\n"
    )
    output = " ".join(cli("check", "mine.py:collate", "--max-examples", 1).output.split())
    assert "read: the parameter max_seq_len as max_length; rows are given with tokens" in output
    assert "tokens of the output as input_ids (unshifted labels)" in output


def test_names_of_ones_own_are_given_with_set():
    def collate(rows, room=64):
        assert all(row["meta"]["source"] == "web" for row in rows)
        return padded(cut(renamed(column(rows, "w"), column(rows, "labels")), slice(room)))

    settings = {"row.meta.source": "web"}
    with pytest.raises(CannotCheck, match="Did you mean 'input_ids'"):
        check(collate, settings={"row.w": "input_id"})
    with pytest.raises(CannotCheck, match=r"(?s)--set row.w=input_ids.*call was: collate\(\[\{"):
        check(collate, settings=settings)
    report = check(
        collate, settings=settings | {"row.w": "input_ids", "max_length_parameter": "room"}
    )
    assert_clean(report, may_warn=["has-supervision"])
    assert "truncation-per-example" in rules(report, "passed")


def test_a_limit_that_is_set_under_its_own_name_is_a_policy():
    report = check(a_limit_of_another_name, settings={"cutoff_len": 4})
    assert report.exit_code == 0 and "truncation-per-example" in rules(report, "passed")


def test_a_call_that_does_not_fit_is_our_error_and_a_plain_crash_is_theirs():
    with pytest.raises(CannotCheck, match=r"(?s)The call was: <lambda>\(\[\{'input_ids.*'decode'"):
        check(lambda rows: [row.decode() for row in rows])
    for collate in (lambda rows: {}["labels_of"], lambda rows: 1 / 0):
        assert rules(check(collate), "failed") == {"no-crash"}


@pytest.mark.parametrize("refuses_from", [5, 4])
def test_overlong_rows_may_be_refused_but_no_others(refuses_from):
    def collate(rows):
        if max(lengths(rows)) >= refuses_from:
            raise ValueError("too long")
        return padded(rows)

    undeclared = check(collate, settings={"max_length": 4})
    assert "--set overflow=refuse" in undeclared.failures[0].message or refuses_from == 4
    report = check(collate, settings={"max_length": 4, "overflow": "refuse"})
    assert rules(report, "failed") == ({"no-crash"} if refuses_from == 4 else set())


def test_a_row_that_should_be_refused_may_not_be_cut():
    report = check(a_limit_of_another_name, settings={"overflow": "refuse"})
    assert "overflow=refuse, example a keeps" in finding(report, "truncation-per-example").message


@pytest.mark.parametrize("copies_first", [False, True])
def test_a_view_of_the_callers_row_is_no_allocation(copies_first):
    def collate(rows, max_length):
        if len(rows) > 1:
            return padded(
                [{k: v.tolist() for k, v in row.items()} for row in cut(rows, slice(max_length))]
            )
        whole = {key: value.clone() if copies_first else value for key, value in rows[0].items()}
        return {key: value.unsqueeze(0)[:, :max_length] for key, value in whole.items()}

    report = check(collate, settings={"extra_key": False, "max_length": 2})
    assert rules(report, "failed") == ({"length-bounded"} if copies_first else set())


@pytest.mark.parametrize(("dtype", "warns"), [(torch.float32, True), (torch.bool, False)])
def test_a_float_mask_of_ones_and_zeros_hides_nothing(dtype, warns):
    def collate(rows):
        allowed = torch.block_diag(*(torch.ones(n, n) for n in lengths(rows))).tril()
        return flat(rows) | {"attention_mask": allowed.to(dtype)[None, None]}

    assert ("fields-aligned" in rules(check(collate), "warned")) == warns


@pytest.mark.parametrize("reverse", [False, True])
def test_ulysses_needs_its_shards_in_rank_order(reverse):
    def shard(batch, rank, world_size):
        batch["shift_labels"] = torch.nn.functional.pad(batch.pop("labels")[:, 1:], (0, 1), value=X)
        index = world_size - 1 - rank if reverse else rank
        return {key: value.chunk(world_size, dim=1)[index] for key, value in batch.items()}

    report = check(shard, kind="sharder", layouts=["sp=2"])
    assert "layout-matches-metadata" in rules(report, "failed" if reverse else "passed")


@pytest.mark.parametrize("with_loss_mask", [False, True])
def test_a_real_batch_of_tokens_need_be_shifted_only_beside_a_loss_mask(with_loss_mask):
    batch = {"tokens": [[5, 6, 7, 8]], "labels": [[X, 6, 7, 8]]}
    report = seqcheck.check_batch(batch | ({"loss_mask": [[0, 1, 1, 1]]} if with_loss_mask else {}))
    assert rules(report, "failed") == ({"shift-exactly-once"} if with_loss_mask else set())


def test_a_required_padding_side_can_be_given_with_set():
    def collate(rows, padding_side):
        return padded(rows, left=padding_side == "left")

    with pytest.raises(CannotCheck, match="--set padding_side=VALUE"):
        check(collate)
    assert_clean(check(collate, settings={"padding_side": "right"}), may_warn=["has-supervision"])


def test_memory_that_held_an_earlier_calls_rows_is_an_allocation():
    """Such memory is freed, and is then often given to the next batch."""
    calls = []

    def collate(rows):
        calls.append(rows)
        if isinstance(rows[0]["labels"], list):
            return padded(rows)
        return {key: value[None] for key, value in calls[0][0].items()}

    driver = user_driver(collate, Job(target="mine"))
    calls.clear()
    options = {"container": "numpy", "reused": True}
    (batch,) = driver.observe(Case(examples=(Example(completion=2),), options=options)).collated
    assert "input_ids" in batch.storage
