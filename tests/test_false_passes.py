"""Ways to earn a pass that is not due, or a failure that is not, by what a collator does."""

import argparse
import functools
import random
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from batches import X, padded
from verdicts import assert_clean, finding, rules

import seqcheck
from seqcheck import Case, Example, Report, Result, Target, reference
from seqcheck.targets.user.constants import constants_of

QUICK = {"max_examples": 25, "settings": {"container": "list"}}


def arrays(rows):
    return {key: np.array(value, np.int64) for key, value in padded(rows).items()}


def masks_last(rows, when):
    batch = arrays(rows)
    if when(*batch["labels"].shape):
        batch["labels"][:, -1:] = X
    return batch


def messages(report, status):
    return " ".join(result.message for result in report.results if result.status == status)


# Fields


@pytest.mark.parametrize("key", ["labels", "attention_mask", "position_ids", "weights"])
@pytest.mark.parametrize("lost_when", [lambda rows: rows > 3, lambda rows: rows == 3])
def test_a_field_that_some_batches_lose(key, lost_when):
    def collate(rows):
        batch = reference.collate_sft(rows)
        batch["weights"] = np.full(len(rows), 0.5)
        return {name: batch[name] for name in batch if name != key or not lost_when(len(rows))}

    found = finding(seqcheck.check(collate, **QUICK), "fields-aligned")
    assert (found.status, found.cause) == ("failed", "field lost") and key in found.message


def test_a_field_that_only_single_rows_keep():
    def collate(rows):
        return arrays(rows) | ({"weights": np.ones(1)} if len(rows) == 1 else {})

    assert finding(seqcheck.check(collate, **QUICK), "fields-aligned").cause == "field lost"


def test_a_field_that_an_option_adds_and_some_batches_lose():
    def collate(rows, weighted=False):
        kept = weighted and len(rows) < 3
        return arrays(rows) | ({"weights": np.ones(len(rows))} if kept else {})

    report = seqcheck.check(Target(collate, options={"weighted": (False, True)}), **QUICK)
    found = finding(report, "fields-aligned")
    assert (found.cause, found.trigger) == ("field lost", {"weighted": True})


def test_a_mask_may_be_left_out_where_nothing_is_padded_and_keys_may_follow_options():
    def collate(rows, positions=False):
        batch = reference.collate_sft(rows)
        if batch["attention_mask"].all():
            del batch["attention_mask"]
        return {key: value for key, value in batch.items() if positions or key != "position_ids"}

    assert_clean(seqcheck.check(Target(collate, options={"positions": (False, True)}), **QUICK))


@pytest.mark.parametrize(
    "width",
    [
        lambda lengths: max(max(lengths) - 1, 0),
        lambda lengths: max(lengths) + 1,
        lambda lengths: min(lengths),
        lambda lengths: lengths[0],
    ],
)
def test_an_unnamed_per_token_field_of_another_width(width):
    def collate(rows):
        lengths = [len(row["input_ids"]) for row in rows]
        return arrays(rows) | {"old_logprobs": np.full((len(rows), width(lengths)), 0.5)}

    found = finding(seqcheck.check(collate, **QUICK), "fields-aligned")
    assert found.status == "failed" and found.message.startswith("old_logprobs grows with")


@pytest.mark.parametrize("padded_too", [False, True])
def test_an_unnamed_field_beside_tokens_that_are_padded_to_a_multiple(padded_too):
    def collate(rows):
        batch = reference.collate_sft(rows, pad_to_multiple_of=16)
        shape = batch["labels"].shape if padded_too else np.shape(padded(rows)["labels"])
        # The features are as wide as a batch of short rows, by chance.
        return batch | {"values": np.full(shape, 0.5), "features": np.full((len(rows), 16), 0.5)}

    report = seqcheck.check(collate, **QUICK)
    failures = [result.message.split()[0] for result in report.failures]
    assert failures == ([] if padded_too else ["values"])


def test_an_unnamed_per_token_field_that_lacks_rows():
    def collate(rows):
        batch = arrays(rows)
        return batch | {"values": np.full(batch["labels"][:3].shape, 0.5)}

    assert "as many rows" in finding(seqcheck.check(collate, **QUICK), "fields-aligned").message


@pytest.mark.parametrize("missing", [0, 1])
def test_an_unnamed_field_is_judged_in_the_form_that_an_option_gives_it(missing):
    def collate(rows, flat=True):
        batch = reference.collate_sft(rows, padding_free=flat)
        values = np.full(batch["labels"].shape, 0.5)
        return batch | {"values": values[0] if flat else values[:, missing:]}

    report = seqcheck.check(Target(collate, options={"flat": (True, False)}), **QUICK)
    assert [result.trigger for result in report.failures] == [{"flat": False}] * missing


def test_unnamed_fields_that_are_not_per_token_raise_no_alarm_and_are_reported_unread():
    def collate(rows, scale=2.0):
        answer = max(sum(label != X for label in row["labels"]) for row in rows)
        return arrays(rows) | {
            "features": np.full((len(rows), 14), 0.5),
            "rewards": np.full((len(rows), answer), 0.5),
            "entropy": np.full(np.shape(padded(rows)["labels"]), 0.5),
            "lengths": [[0.5] * len(row["input_ids"]) for row in rows],
        }

    report = seqcheck.check(collate, **QUICK)
    assert_clean(report, may_warn=["no-crash"])
    assert {(result.unread, result.unvaried) for result in report.results} == {
        (("entropy", "features", "lengths", "rewards"), ("scale",))
    }


def test_a_declared_key_that_the_output_lacks_is_refused():
    with pytest.raises(seqcheck.CannotCheck, match="Unknown output key 'lables'"):
        seqcheck.check(padded, settings={"loss_mask_key": "lables"})


def test_packed_rows_leak_under_flash_attention_unless_their_offsets_are_given():
    from seqcheck.targets.hf.tiny import tiny_model

    model = tiny_model()
    model.config._attn_implementation = "flash_attention_2"
    batch = {"input_ids": [[5, 6, 7, 8]] * 2, "position_ids": [[0, 1, 0, 1]] * 2}
    batch["labels"] = [[X, 6, X, 8]] * 2
    offsets = {f"cu_seq_lens_{side}": [0, 2, 4, 6, 8] for side in "qk"}
    offsets |= {f"max_length_{side}": 2 for side in "qk"}
    assert rules(seqcheck.check_batch(batch, model=model), "failed") == {"documents-isolated"}
    assert seqcheck.check_batch(batch | offsets, model=model).exit_code == 0


# Too little was checked


@pytest.mark.parametrize(
    "takes",
    [
        lambda lengths: not any(lengths),
        lambda lengths: len(lengths) == 1,
        lambda lengths: max(lengths) < 3,
    ],
)
def test_a_collator_that_refuses_most_inputs(takes):
    def collate(rows):
        if not takes([len(row["input_ids"]) for row in rows]):
            raise NotImplementedError("later")
        return padded(rows)

    report = seqcheck.check(collate, max_examples=60, settings={"container": "list"})
    assert report.exit_code == 2


def test_a_policy_under_which_nothing_comes_through():
    def collate(rows):
        return padded([{"input_ids": [], "labels": []}])

    settings = {"max_length": 1, "overflow": "drop", "drops_unsupervised": True}
    report = seqcheck.check(collate, max_examples=20, settings=settings | {"container": "list"})
    assert report.exit_code == 2 and "really checked" in messages(report, "error")


def test_the_search_goes_on_after_a_hang():
    def collate(rows):
        while any(not row["input_ids"] for row in rows):
            time.sleep(1)
        return masks_last(rows, lambda _, width: width > 1500)

    report = seqcheck.check(collate, deadline=1, **QUICK)
    assert rules(report, "warned") == {"no-crash"}
    assert rules(report, "failed") == {"supervision-exact"}


def test_a_setting_that_has_no_effect_is_named():
    settings = {"packing": "wrapped", "overflow": "split"}
    report = seqcheck.check("reference", layouts="dp=1", settings=settings, max_examples=5)
    assert "overflow=split was not used: here it needs packing=best_fit" in messages(
        report, "skipped"
    )
    report = seqcheck.check(
        "reference", layouts="cp=2", settings={"keeps_eos": True}, max_examples=2
    )
    assert "keeps_eos=True was not used" in messages(report, "skipped")


def test_a_policy_on_overlong_examples_is_not_used_without_a_limit():
    settings = {"truncation_mode": "keep_end", "container": "list"}
    report = seqcheck.check(padded, settings=settings, max_examples=3)
    assert "keep_end was not used: it needs a limit" in messages(report, "skipped")


# Sizes


@pytest.mark.parametrize("when", ["width == 32", "width == 4097", "rows == 128"])
def test_a_fault_at_a_block_size(when):
    # In a string, the number is no constant of the collator's.
    def collate(rows):
        return masks_last(rows, lambda rows, width: eval(when))

    report = seqcheck.check(collate, settings={"container": "list"})
    assert rules(report, "failed") == {"supervision-exact"}


def test_a_block_size_is_met_although_rows_are_joined_and_ended():
    def collate(rows, eos_token_id):
        ended = [
            {key: [*row[key], eos_token_id] for key in ("input_ids", "labels")} for row in rows
        ]
        batch = reference.collate_sft(ended, padding_free=True)
        if batch["labels"].size == int("255"):
            batch["labels"][:, -2] = X
        return batch

    report = seqcheck.check(collate, settings={"container": "list", "eos_token_id": 1})
    assert rules(report, "failed") == {"supervision-exact"}


BLOCK = 173


def at_a_global(rows):
    return masks_last(rows, lambda _, width: width == BLOCK + 1)


def at_a_default(rows, chunk=59):
    return masks_last(rows, lambda count, _: count == chunk)


class AtAnAttribute:
    window = 301

    def __call__(self, rows):
        return masks_last(rows, lambda _, width: width == self.window)


@pytest.mark.parametrize(
    ("collate", "settings"),
    [
        (at_a_global, {}),
        (at_a_default, {}),
        (at_a_default, {"chunk": 77}),
        (functools.partial(at_a_default, chunk=83), {}),
        (AtAnAttribute, {}),
    ],
)
def test_a_fault_at_a_constant_of_the_targets_own(collate, settings):
    report = seqcheck.check(collate, max_examples=4, settings=settings | {"container": "list"})
    assert rules(report, "failed") == {"supervision-exact"}


@dataclass(slots=True)
class Config:
    block: int


class Hides:
    arguments = (argparse.Namespace(block=41), Config(43), {47}, range(53), np.int64(59))

    @staticmethod
    def static():
        return 61

    @property
    def computed(self):
        return 67


def test_constants_are_found_wherever_code_keeps_them():
    assert {41, 43, 47, 53, 59, 61, 67} <= {*constants_of(Hides())}
    # Installed code is read if it is the target, and not if the target merely calls it.
    assert 70 in constants_of(textwrap.TextWrapper)
    assert constants_of(lambda rows: textwrap.TextWrapper()) == ()


def test_one_seed_gives_the_same_cases_whatever_is_imported(tmp_path):
    (tmp_path / "tables.py").write_text(f"NUMBERS = {list(range(-300, 300))}")
    code = (
        "from seqcheck import Case; from seqcheck.search.generate import drawn; "
        "from seqcheck.targets.reference.collation import Collation; "
        "print(drawn(Collation.spec, Case(examples=()), {}, 50, 3))"
    )
    plain, beside = (
        subprocess.check_output([sys.executable, "-c", first + code], cwd=tmp_path, timeout=120)
        for first in ("", "import tables, hypothesis; ")
    )
    assert plain == beside


# Flaky failures and replays


def test_a_failure_that_does_not_repeat_is_flaky_and_its_replay_is_no_pass(cli, monkeypatch):
    Path("c.py").write_text(
        "import os, seqcheck\ncalls = []\n"
        "def collate(rows):\n    calls.append(rows)\n"
        "    assert len(calls) != int(os.environ['FAILS_AT'])\n"
        "    return seqcheck.reference.collate_sft(rows)"
    )
    monkeypatch.setenv("FAILS_AT", "5")
    words = ("c.py:collate", "--set", "container=list", "--set", "reused=false")
    assert "flaky" in cli("check", *words, "--max-examples", 20, "--json", "r.json").output
    assert finding(Report.load("r.json"), "no-crash").flaky
    monkeypatch.setenv("FAILS_AT", "-1")
    replayed = cli("replay", "r.json", "--target", "c.py:collate")
    assert replayed.exit_code == 2 and "does not prove it fixed" in replayed.output


def test_a_random_failure_is_flaky_and_a_steady_one_is_not():
    def sometimes(rows):
        return masks_last(rows, lambda *_: random.SystemRandom().random() < 0.3)

    assert finding(seqcheck.check(sometimes, **QUICK), "supervision-exact").flaky
    steady = seqcheck.check(lambda rows: masks_last(rows, lambda *_: True), **QUICK)
    assert not finding(steady, "supervision-exact").flaky


@pytest.mark.parametrize(("code", "status"), [("pack", "passed"), ("first", "inconclusive")])
def test_a_witness_passes_once_its_rule_has_nothing_left_to_judge(cli, code, status):
    Path("c.py").write_text(
        "from seqcheck import reference as r\n"
        "def pack(rows): return r.collate_sft(r.pack(rows, max_length=64))\n"
        "def first(rows): return r.collate_sft(rows[: 1 if len(rows[0]['labels']) == 2 else 9])\n"
    )
    witness = Case(examples=(Example(completion=2),) * 2, declared={"max_length": 64})
    old = Result(target="c.py:old", rule="packing-efficient", status="warned", witness=witness)
    Report(results=(old,)).save("r.json")
    cli("replay", "r.json", "--target", f"c.py:{code}", "--json", "again.json")
    assert [result.status for result in Report.load("again.json").results] == [status]
