"""Standalone scripts are run: each fails where its finding shows, and passes where it does not."""

import re
import runpy
from pathlib import Path
from unittest.mock import patch

import pytest
from verdicts import ROOT

from seqcheck import Case, Example, Layout, Report, Result
from seqcheck.checking.session import GivenTarget, Session
from seqcheck.core import known_findings
from seqcheck.environments.building import environment
from seqcheck.scripts import making
from seqcheck.scripts.writing import literal

LONG = pytest.mark.long
KNOWN = known_findings.load(ROOT / "properties/known-findings.json")
ROWS = tuple(Example(prompt=p, completion=c) for p, c in ((1, 4), (2, 1), (1, 2), (1, 6)))
PAIRS = tuple(Example(prompt=1, completion=c, rejected=r) for c, r in ((4, 2), (1, 3), (6, 1)))


def finding(entry):
    fields = {name: getattr(entry, name) for name in ("target", "rule", "cause", "witness")}
    return Result(status="failed", **fields)


def run_here(text, tmp_path):
    """In this process, which has imported the libraries already."""
    assert not re.search("seqcheck", text)
    (tmp_path / "script.py").write_text(text)
    with patch("tempfile.tempdir", str(tmp_path)):
        runpy.run_path(str(tmp_path / "script.py"))


@pytest.fixture(scope="module")
def session():
    with Session() as session:
        yield session


def test_literals_read_back():
    value = {"a\"'\n\\": [*range(5, 900), *[-100] * 50, 3], "b": [([1], [2])] * 40, "c": None}
    assert eval(literal(value)) == value and len(literal(value)) < 800


def test_the_command_writes_a_script_and_runs_it(cli):
    (left,) = [entry for entry in KNOWN if entry.target == "transformers.collators"]
    own = Result(target="mine.py:collate", rule="pure", status="failed", witness=left.witness)
    Report(results=(own, finding(left))).save("r.json")
    done = cli("script", "r.json", "--out", ".")
    assert done.exit_code == 2 and "No script. It is not in a library" in done.output
    assert "finding_2_padding_unsupervised.py shows it. AssertionError" in done.output
    assert len(Path("finding_2_padding_unsupervised.py").read_text().splitlines()) < 50


@pytest.mark.parametrize(
    "entry",
    [
        pytest.param(entry, marks=[] if entry.target in ("trl.sft", "trl.pack") else LONG)
        for entry in sorted(KNOWN, key=lambda entry: entry.target)
        if entry.layout == Layout()
    ],
    ids=lambda entry: f"{entry.target}-{entry.rule}",
)
def test_each_current_finding_has_a_script_that_shows_it(session, entry, tmp_path):
    script = making.make(session, finding(entry), ())
    with pytest.raises(Exception) as raised:
        run_here(script.text, tmp_path)
    assert re.search(script.fails_with, raised.typename)


SAMPLES = (Example(completion=1, copies=10),)
FIXED = [
    ("trl.pack", "tokens-conserved", "trl==1.13.0", "1.14.0",
     "dp=1", ROWS, {"strategy": "wrapped", "map_batch_size": 1}),
    ("trl.sft", "pad-id-irrelevant", "trl==0.16.0", "0.16.1",
     "dp=1", ROWS, {"pad_token_id": "eos"}),
    ("trl.dpo", "truncation-per-example", "trl==0.17.0", "0.18.0",
     "dp=1", PAIRS, {"max_length": 3, "truncation_mode": "keep_end"}),
    ("transformers.trainer", "gradient-matches", "transformers==4.45.2", "4.46.1",
     "dp=1", ROWS, {"gradient_accumulation_steps": 2}),
    ("accelerate.loader", "resume-is-suffix", "accelerate==1.14.0", "1.15.0",
     "dp=2", SAMPLES, {"sampler": "random", "use_seedable_sampler": True}),
    ("accelerate.loader", "resume-is-suffix", "accelerate==1.12.0", "1.13.0",
     "dp=2", SAMPLES, {"use_stateful_dataloader": True}),
    ("transformers.trainer", "resume-is-suffix", "transformers==4.57.6", "5.0.0",
     "dp=1", SAMPLES, {"resume_from_checkpoint": True}),
    ("deepspeed.ulysses", "epoch-complete", "deepspeed==0.17.4", "0.17.5",
     "sp=2", ROWS, {"epochs": 2}),
    ("megatron.dataset", "pad-id-irrelevant", "megatron-core==0.15.3", "0.16.0",
     "dp=1", (Example(completion=2),), {"pad_token_id": "eos"}),
    ("accelerate.parallel", "no-crash", "accelerate==1.12.0", "1.13.0", "cp=2", ROWS, {}),
    ("megatron.batch", "replicas-agree", "megatron-core==0.17.1", None,
     "tp=2,pp=2", ROWS, {"mode": "sft"}),
    ("megatron.batch", "call-compatible", "megatron-core==0.18.0", "0.17.1",
     "dp=1", (), {"call": "megatron-bridge 0.3.0 to 0.4.2"}),
    ("megatron.dataset", "pure", "megatron-core==0.20.1", "0.21.0", "dp=1", ROWS, {"reused": True}),
    ("deepspeed.ulysses", "positions-correct", "deepspeed==0.18.2", None,
     "sp=2", ROWS, {"position_ids": False}),
]  # fmt: skip


@LONG
@pytest.mark.parametrize("fault", FIXED, ids=lambda fault: f"{fault[0]}-{fault[1]}")
def test_a_script_fails_on_the_bad_release_and_passes_on_the_good(cli, fault):
    """`good` is None where that release refuses the input, or has moved the function."""
    target, rule, pin, good, layout, examples, options = fault
    kind, layout = "preference" if examples is PAIRS else "sft", Layout.parse(layout)
    witness = Case(examples=examples, kind=kind, options=options, layout=layout)
    result = Result(target=target, rule=rule, status="failed", trigger=options, witness=witness)
    Report(results=(result,)).save("r.json")
    done = cli("script", "r.json", "--with", pin, "--out", ".")
    assert done.exit_code == 0, done.output
    if good:
        pins = (f"{pin.partition('==')[0]}=={good}",)
        place = environment(pins, GivenTarget(target).libraries(layout), print)
        code, output = making.run_script(next(Path().glob("*.py")), place)
        assert code == 0, output
