"""An accepted finding covers what was accepted and no more, under any name of its target."""

import json
from pathlib import Path

import pytest

FAULTY = """
import os
import seqcheck

def collate(rows):
    batch = seqcheck.reference.collate_sft(rows)
    count, width = batch["labels"].shape
    if eval(os.environ["WRONG_WHEN"]):
        batch["labels"][:, -1:] = -100
    return batch

wrapped = seqcheck.Target(collate)
"""
SHORT = ("--set", "container=list", "--max-examples", 30)


@pytest.fixture
def accepted(cli, monkeypatch):
    """Accepts a fault. Returns a function that checks a later form of it."""
    Path("mine").mkdir()
    Path("mine/faulty.py").write_text(FAULTY)

    def accept(when, target="mine/faulty.py:collate"):
        monkeypatch.setenv("WRONG_WHEN", when)
        assert cli("check", target, *SHORT, "--json", "r.json").exit_code == 1
        cli("accept", "r.json", "--known", "known.json", "--reason", "For now.")

        def check(when, target=target, *more):
            monkeypatch.setenv("WRONG_WHEN", when)
            return cli("check", target, *SHORT, "--known", "known.json", "--json", "r.json", *more)

        return check

    return accept


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("count >= 4", "count >= 2"),
        ("count == 2", "count >= 2"),
        ("width == 3", "width in (3, 2100)"),
    ],
)
def test_a_known_finding_that_has_grown_is_new_until_it_is_accepted(cli, accepted, before, after):
    check = accepted(before)
    assert check(before, "mine/faulty.py:collate", "--seed", 5).exit_code == 0
    Path("r.json").rename("old.json")
    grown = check(after)
    assert grown.exit_code == 1 and "has grown" in grown.output
    assert cli("diff", "old.json", "r.json").exit_code == 1
    cli("accept", "r.json", "--known", "known.json", "--reason", "Still.")
    again = cli("accept", "r.json", "--known", "known.json", "--reason", "Still.")
    assert "0 added, 0 stale" in again.output
    assert check(after).exit_code == 0


def test_growth_beside_the_witness_shows_under_another_seed(accepted):
    check = accepted("count == 2")
    assert check("count in (2, 6)", "mine/faulty.py:collate", "--seed", 5).exit_code == 1


@pytest.mark.long
def test_an_entry_of_an_earlier_release_cannot_grow_either(accepted):
    check = accepted("count >= 4")
    stored = json.loads(Path("known.json").read_text())
    for entry in stored["findings"]:
        del entry["passed_cases"], entry["definition"], entry["flaky"]
    Path("known.json").write_text(json.dumps(stored))
    assert (check("count >= 4").exit_code, check("count >= 3").exit_code) == (0, 1)


def test_an_accepted_crash_on_every_input_is_no_pass(accepted):
    assert accepted("1 / 0")("1 / 0").exit_code == 2


NAMES = ["mine/faulty.py:collate", "mine.faulty:collate", "mine/faulty.py:wrapped"]


@pytest.mark.long
@pytest.mark.parametrize("first", NAMES)
def test_an_entry_does_not_depend_on_how_the_target_was_named(accepted, first):
    check = accepted("count > 1", first)
    names = [*NAMES, f"{Path('mine/faulty.py').resolve()}:collate"]
    assert [check("count > 1", name).exit_code for name in names if name != first] == [0] * 3


def test_an_entry_is_not_about_another_file_of_the_same_name(accepted):
    Path("other").mkdir()
    Path("other/faulty.py").write_text(FAULTY)
    assert accepted("count > 1")("count > 1", "other/faulty.py:collate").exit_code == 1
