"""The command line, on users' files."""

import json
import re
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import click
import pytest
from verdicts import ROOT

from seqcheck import Case, Result
from seqcheck import cli as package
from seqcheck.rules.rule import RULES

GOOD, BAD = (f"{ROOT}/examples/collators.py:{name}" for name in ("Padded", "padding_free"))
QUICK = ("--max-examples", 40, "--set", "container=list")


def results(path):
    return json.loads(Path(path).read_text())["results"]


def test_help_groups_every_command_and_leads_with_the_usual_ones(cli):
    _, *sections = cli("--help").output.partition("Options:")[2].split("\n\n")
    groups = [re.findall(r"(?m)^  (\w+)  ", section) for section in sections]
    assert groups[0] == ["run", "preflight", "check", "matrix"]
    modules = (import_module(each.name) for each in iter_modules(package.__path__, "seqcheck.cli."))
    members = (each for module in modules for each in vars(module).values())
    defined = {each.name for each in members if isinstance(each, click.Command)}
    assert sorted(name for group in groups for name in group) == sorted(defined)
    assert not any("..." in section for section in sections)


def test_the_replay_hint_names_the_checkout_and_the_device(cli, monkeypatch):
    finding = Result(
        target="megatron.batch",
        rule="pure",
        status="failed",
        device="rehearsal",
        settings={"checkout": "../mine"},
        witness=Case(examples=()),
    )
    monkeypatch.setattr("seqcheck.cli.check.check_in", lambda *_: [finding])
    *_, hint, verdict = cli("check", "megatron.batch", "--json", "r.json").output.splitlines()
    assert verdict == "FAILED. Found 1 failure."
    assert hint == "Replay: seqcheck replay r.json --device rehearsal --set checkout=../mine"


def test_the_manual_shows_what_the_example_prints(cli, monkeypatch):
    monkeypatch.chdir(ROOT)
    done = cli("check", "examples/collators.py:padding_free")
    failure = done.output[done.output.index("FAILED") :].partition("\n\nexamples/")[0]
    assert done.exit_code == 1
    assert failure in (ROOT / "docs/your-code.md").read_text()


def test_the_report_has_the_documented_fields(cli):
    assert cli("check", BAD, *QUICK, "--seed", 3, "--json", "new/report.json").exit_code == 1
    report = json.loads(Path("new/report.json").read_text())
    assert (report["schema"], report["seed"]) == (1, 3)
    (failed,) = [result for result in report["results"] if result["status"] == "failed"]
    assert failed["rule"] == "no-cross-document-target"
    assert failed["layout"] == {"dp": 1, "tp": 1, "pp": 1, "cp": 1, "sp": 1}
    assert [
        failed[key] for key in ("known", "launcher", "backend", "device", "stand_ins", "trigger")
    ] == [False, None, None, "cpu", [], {}]
    assert failed["witness"]["examples"] == [{"completion": 1}] * 2
    assert failed["cases"] > 0 and "torch" in failed["versions"]


def test_one_seed_gives_one_report(cli):
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        cli("check", GOOD, *QUICK, "--seed", seed, "--json", name)
    assert results("a") == results("b") != results("c")


def test_a_replay_fails_until_the_code_is_fixed(cli):
    cli("check", BAD, *QUICK, "--json", "report.json")
    refused = cli("replay", "report.json")
    assert refused.exit_code == 2 and f"--target {BAD}" in refused.output
    assert cli("replay", "report.json", "--target", BAD).exit_code == 1
    assert cli("replay", "report.json", "--target", GOOD, "--json", "after.json").exit_code == 0
    assert ("no-cross-document-target", "passed") in [
        (r["rule"], r["status"]) for r in results("after.json")
    ]


def test_a_known_warning_does_not_excuse_a_failure_of_the_same_cause(cli):
    source = (
        "import seqcheck\ndef collate(rows):\n    rows[0]['labels'][%d]\n    return "
        "seqcheck.reference.collate_sft(rows)"
    )
    Path("mine.py").write_text(source % 0)
    check = ("check", "mine.py:collate", *QUICK)
    assert "WARNED no-crash" in cli(*check, "--json", "report.json").output
    cli("accept", "report.json", "--known", "known.json", "--reason", "we have no empty rows")
    Path("mine.py").write_text(source % 1)
    assert cli(*check, "--known", "known.json").exit_code == 1


def test_a_report_cannot_name_a_checkout_to_import(cli):
    result = {"target": "megatron.batch", "rule": "no-crash", "status": "failed"}
    result |= {"settings": {"checkout": "/somewhere"}, "witness": {"examples": []}}
    Path("report.json").write_text(json.dumps({"schema": 1, "results": [result]}))
    done = cli("replay", "report.json")
    assert done.exit_code == 2 and "--set checkout=/somewhere" in done.output


def test_known_findings_pass_until_they_are_stale_or_joined_by_new_ones(cli):
    source = (ROOT / "examples/collators.py").read_text()
    check = ("check", "mine.py:padding_free", *QUICK, "--json", "report.json")
    accept = ("accept", "report.json", "--known", "known.json")
    Path("mine.py").write_text(source)
    cli(*check)
    assert cli(*accept).exit_code == 2
    assert cli(*accept, "--reason", "a fix is under way").exit_code == 0
    known = cli(*check, "--known", "known.json")
    assert known.exit_code == 0 and "a fix is under way" in known.output

    Path("mine.py").write_text(source.replace("[[p for", "[[p + 5 for"))
    assert cli(*check, "--known", "known.json").exit_code == 1

    Path("mine.py").write_text(
        source.replace('for t in row["labels"]', 'for t in [-100, *row["labels"][1:]]')
    )
    stale = cli(*check, "--known", "known.json")
    assert stale.exit_code == 0 and "STALE no-cross-document-target" in stale.output
    cli(*accept, "--reason", "empty rows")
    assert "no-cross-document-target" not in Path("known.json").read_text()


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["check", "trl.sfft"], "Did you mean 'trl.sft'?"),
        (["check", "mine.py"], "mine.py:collate"),
        (["check", "absent.py:collate"], "There is no file absent.py"),
        (["check", "broken.py:collate"], "broken.py does not import. SyntaxError"),
        (["check", "needy.py:collate"], "No module named 'nonesuch'"),
        (["check", "quits.py:collate"], "SystemExit"),
        (["check", f"{GOOD}d"], "Did you mean 'Padded'?"),
        (["check", GOOD, "--set", "max_lenght=3"], "Did you mean 'max_length'?"),
        (["check", GOOD, "--set", "max_length"], "KEY=VALUE"),
        (["check", GOOD, "--set", "max_length=0"], "a whole number from 1 up"),
        (["check", GOOD, "--set", "overflow=spill"], "cut, split, wrap, drop"),
        (["check", GOOD, "--layout", "xp=2"], "Unknown layout axis"),
        (["check", GOOD, "--layout", "tp=0"], "from 1 up"),
        (["check", GOOD, "--layout", "tp=2"], "runs on one rank"),
        (["check", "trl.kto", "--layout", "tp=2"], "trl.kto has no tp axis"),
        (["check", "trl.sft", "--with", "trl>=1"], "PKG==VERSION"),
        (["check", "trl.sft", "--with", "torch==2.0.0"], "torch cannot be pinned"),
        (["check", GOOD, "--known", "absent.json"], "Cannot read the known-findings file"),
        (["check", GOOD, "--json", "."], "it is a folder"),
        (["replay", "broken.py"], "is not valid JSON"),
        (["replay", "foreign.json"], "is not a seqcheck report"),
        (["replay", "newer.json"], "Upgrade seqcheck"),
        (["explain", "no-crush"], "Did you mean 'no-crash'?"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(cli, words, says):
    files = {"broken.py": "def (", "needy.py": "import nonesuch", "quits.py": "exit(3)"}
    for name, text in (files | {"foreign.json": "{}", "newer.json": '{"schema": 99}'}).items():
        Path(name).write_text(text)
    done = cli(*words)
    assert (done.exit_code, "Traceback" in done.output) == (2, False)
    assert says in done.output


def test_a_setting_chooses_among_the_default_layouts(cli):
    done = cli(
        "check", "reference", "--set", "padding_free=true", "--max-examples", 5, "--json", "r.json"
    )
    assert done.exit_code == 0
    assert {r["layout"]["sp"] for r in results("r.json") if r["status"] == "passed"} == {1}


def test_a_missing_library_names_the_extra(cli, monkeypatch):
    monkeypatch.setattr("seqcheck.targets.catalogue.versions", lambda *_: {})
    done = cli("check", "trl.sft")
    assert done.exit_code == 2 and "[hf] extra" in done.output


def test_a_collator_that_hangs_is_interrupted(cli):
    Path("slow.py").write_text("def collate(rows):\n    while True: print('still here')")
    done = cli("check", "slow.py:collate", "--deadline", 0.2)
    assert done.exit_code == 1
    assert "slow.py:2 in collate" in done.output and "still here" not in done.output


def test_every_rule_is_listed_explained_and_documented(cli):
    listed, documented = cli("list").output, (ROOT / "docs/rules.md").read_text()
    for rule in RULES.values():
        assert rule.summary in listed
        assert rule.summary in " ".join(cli("explain", rule.id).output.split())
        assert f"`{rule.id}`" in documented
