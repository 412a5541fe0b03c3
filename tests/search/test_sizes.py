"""A pass needs enough real cases, and the sizes at which faults hide."""

import argparse
import functools
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass

import numpy as np
import pytest
from batches import X, padded
from small_checks import QUICK, masks_last, messages
from verdicts import ROOT, rules

import seqcheck
from seqcheck import reference
from seqcheck.targets.user.constants import constants_of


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
        f"import sys; sys.path.append('{ROOT}/tests/support'); "
        "from seqcheck import Case; from drawing import drawn; "
        "from seqcheck.targets.reference import Collation; "
        "print(drawn(Collation.spec, Case(examples=()), {}, 50, 3))"
    )
    plain, beside = (
        subprocess.check_output([sys.executable, "-c", first + code], cwd=tmp_path, timeout=120)
        for first in ("", "import tables, hypothesis; ")
    )
    assert plain == beside
