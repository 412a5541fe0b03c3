"""`seqcheck run` from the command line: real processes, and commands that go wrong."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from verdicts import ROOT, rules

from seqcheck import Report

PYTHON, OWN_DATA = sys.executable, ROOT / "tests/loops/own_data.py"
EXAMPLE = (PYTHON, ROOT / "examples/run/loop.py")
LEAVES_A_CHILD = """
import subprocess, sys, time
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("pid", "w").write(str(child.pid))
print("the last words")
"""


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give the command as its words"),
        (["--", "no-such-trainer"], "'no-such-trainer' was not found"),
        (["--", "python train.py"], "Give its words apart"),
        (["--", "cat", "{config:absent.yaml}"], "Cannot read the config absent.yaml"),
        (["--set", "format=csv", "--", "true"], "Cannot set format=csv"),
        (["--set", "records=5001", "--", "true"], "Use 1 to 5,000"),
        (["--vary", "batch=4,2", "--", "true"], "the command has no {batch}"),
        (["--vary", "batch=4", "--", "true"], "two or more"),
    ],
)
def test_bad_input_is_named(cli, words, message):
    done = cli("run", *words)
    assert done.exit_code == 2
    assert message in " ".join(done.output.split())


@pytest.mark.parametrize(
    ("then", "message"),
    [
        ("sys.exit(3)", "The command failed: it exited with code 3."),
        ("time.sleep(600)", "The command hangs"),
        ("", "The command never called backward."),
    ],
)
def test_a_command_that_trains_nothing_says_why_and_leaves_no_process(cli, then, message):
    deadline = 3 if "sleep" in then else 60
    done = cli(
        "run",
        "--deadline",
        deadline,
        "--allow-write",
        "pid",
        "--",
        PYTHON,
        "-c",
        LEAVES_A_CHILD + then,
    )
    assert done.exit_code == 2
    assert message in done.output
    assert "the last words" in done.output
    assert not psutil.pid_exists(int(Path("pid").read_text()))


@pytest.mark.parametrize("given", ["configs/job.json", "configs"])
def test_a_config_is_filled_in_on_a_copy(cli, given):
    text = '{"data": "{data}", "shell": "${model}", "other": "{name}"}'
    Path("configs").mkdir()
    Path("configs/job.json").write_text(text)
    copy = 'cp "$(find "$0" -type f)" seen.json; head -1 "$SEQCHECK_DATA" > record.json'
    cli("run", "--allow-write", ".", "--", "sh", "-c", copy, f"{{config:{given}}}")
    seen = json.loads(Path("seen.json").read_text())
    assert seen.pop("data").endswith("/data.jsonl")
    assert seen == {"shell": "${model}", "other": "{name}"}
    assert json.loads(Path("record.json").read_text()).keys() == {"prompt", "completion"}
    assert Path("configs/job.json").read_text() == text


def test_steps_ends_a_job_on_its_own_data_and_shows_what_it_trains(cli):
    endless = OWN_DATA.read_text().replace("range(0, len(data) - 1, 16)", "iter(int, 1)")
    Path("train.py").write_text(endless)
    done = cli("run", "--steps", 2, "--json", "run.json", "--", PYTHON, "train.py")
    assert done.exit_code == 0, done.output
    report = Report.load("run.json")
    assert max(result.cases for result in report.results) == 2
    assert [(span.role, span.weight) for span in report.views[0].spans] == [
        ("context", ""),
        ("trained", "1/48"),
    ]
    assert "x 1/48" in done.output
    assert cli("report", "run.json", "--html", "run.html").exit_code == 0
    assert "each 1/48" in Path("run.html").read_text()


@pytest.mark.long
def test_text_is_decoded_with_the_jobs_own_tokenizer(cli):
    Path("mine.jsonl").write_text('{"prompt": "t90; t40;", "completion": "t77; t21;"}\n')
    cli("run", "--keep-text", "--json", "run.json", "--", *EXAMPLE, "{model}", "mine.jsonl")
    context, trained = Report.load("run.json").views[0].spans
    assert context.text.split() == ["t90;", "t40;"]
    assert (trained.text.split()[:2], trained.weight) == (["t77;", "t21;"], "1/3")


@pytest.mark.long
@pytest.mark.parametrize("loop", ["own_data", "own_gpt", "left_padded_chat", "block_mask"])
def test_the_observer_leaves_training_bit_identical(cli, loop):
    saves = "\ntorch.save(model.state_dict(), sys.argv[3])\n"
    Path("train.py").write_text("import sys\n" + OWN_DATA.with_stem(loop).read_text() + saves)
    both = '"$0" train.py "$@" observed.pt && env -u SEQCHECK_OBSERVER "$0" train.py "$@" alone.pt'
    inputs = ("unused", "unused") if loop == "own_data" else ("{model}", "{data}")
    command = ("sh", "-c", both, PYTHON, *inputs)
    assert cli("run", "--allow-write", ".", "--", *command).exit_code == 0
    import torch

    torch.testing.assert_close(torch.load("observed.pt"), torch.load("alone.pt"), rtol=0, atol=0)


@pytest.mark.long
def test_it_works_in_an_environment_that_has_torch_and_no_seqcheck(cli):
    import torch

    subprocess.run([PYTHON, "-m", "venv", "--without-pip", "other"], check=True, timeout=60)
    (packages,) = Path("other").glob("lib/*/site-packages")
    for entry in Path(torch.__file__).parents[1].iterdir():
        if "seqcheck" not in entry.name:
            (packages / entry.name).symlink_to(entry)
    absent = "import importlib.util; assert not importlib.util.find_spec('seqcheck')\n"
    Path("train.py").write_text(absent + OWN_DATA.read_text())
    done = cli("run", "--", "other/bin/python", "train.py")
    assert done.exit_code == 0, done.output


@pytest.mark.long
def test_torchruns_ranks_are_observed(cli):
    launch = ("torchrun", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2)
    loop = (OWN_DATA.with_stem("ddp"), "{model}", "{data}")
    done = cli("run", "--json", "run.json", "--", *launch, *loop)
    assert done.exit_code == 0, done.output
    report = Report.load("run.json")
    assert {str(result.layout) for result in report.results} == {"dp=2"}
    assert rules(report, "passed") >= {"gradient-matches", "dp-partition"}


@pytest.mark.long
def test_a_finding_can_be_accepted(cli):
    command = ("--", *EXAMPLE, "{model}", "{data}", "--mean-of-means")
    assert cli("run", "--json", "run.json", *command).exit_code == 1
    assert cli("accept", "run.json", "--known", "known.json", "--reason", "Meant.").exit_code == 0
    done = cli("run", "--known", "known.json", *command)
    assert (done.exit_code, "KNOWN gradient-matches" in done.output) == (0, True)
