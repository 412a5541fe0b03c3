"""A command's known finding covers what was accepted, and no more."""

import json
from pathlib import Path

import pytest
from verdicts import finding
from warm_loops import use_forks

from seqcheck import Report

LOOP = """
import json, sys, torch
rows = [[int(w[1:-1]) for w in json.loads(x)["text"].split()] + [1] for x in open(sys.argv[1])]
del rows[10 : 10 + {lost}]
model = torch.nn.Sequential(torch.nn.Embedding(999, 32), torch.nn.Linear(32, 999))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, chosen in enumerate(torch.utils.data.DataLoader(rows, 10, collate_fn=list)):
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, chosen)), True)
    logits = model(ids)[:, :-1].mT
    loss = torch.nn.functional.cross_entropy(logits, ids.roll(-{shift}, 1)[:, :-1], ignore_index=0)
    (loss * ({factor})).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
LAST = "0.5 if step == 4 else 1"


@pytest.fixture
def run(cli, monkeypatch):
    use_forks(monkeypatch)

    def run(*options, factor="1", lost=0, shift=1):
        Path("train.py").write_text(LOOP.format(factor=factor, lost=lost, shift=shift))
        options = ("--set", "format=text", "--max-examples", "1", "--json", "run.json", *options)
        return cli("run", *options, "--", "1", "train.py", "{data}")

    return run


def accept(cli):
    return cli("accept", "run.json", "--known", "known.json", "--reason", "Meant.").output


@pytest.mark.long
@pytest.mark.parametrize(
    ("accepted", "later"),
    [
        ({"factor": LAST}, {"factor": "-1"}),
        ({"factor": LAST}, {"factor": "0.5"}),
        ({"factor": LAST}, {"factor": "3 if step == 4 else 1"}),
        ({"factor": LAST}, {"factor": "0.01 if step == 4 else 1"}),
        ({"lost": 5}, {"lost": 15}),
    ],
)
def test_a_finding_that_grows_is_new_until_it_is_accepted_again(cli, run, accepted, later):
    assert run(**accepted).exit_code == 1
    accept(cli)
    assert run("--known", "known.json", **accepted).exit_code == 0
    done = run("--known", "known.json", **later)
    assert (done.exit_code, "A known finding has grown" in done.output) == (1, True)
    assert "1 added" in accept(cli)
    assert len(json.loads(Path("known.json").read_text())["findings"]) == 1
    assert run("--known", "known.json", **later).exit_code == 0


def test_labels_that_are_not_shifted_do_not_stand_for_labels_shifted_twice(cli, run):
    run(shift=0)
    accept(cli)
    run("--known", "known.json", shift=2)
    found = finding(Report.load("run.json"), "shift-exactly-once")
    assert (found.known, found.grown) == (False, True)


@pytest.mark.long
def test_an_entry_with_no_extent_gets_one_and_keeps_its_reason(cli, run):
    run(factor=LAST)
    accept(cli)
    file = json.loads(Path("known.json").read_text())
    file["findings"][0] |= {"extent": None, "reason": "Long ago."}
    Path("known.json").write_text(json.dumps(file))
    assert run("--known", "known.json", factor=LAST).exit_code == 0
    accept(cli)
    assert "Long ago." in Path("known.json").read_text()
    assert run("--known", "known.json", factor="-1").exit_code == 1
