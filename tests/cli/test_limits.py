"""Past a limit, a command refuses at once. No user's text reaches the terminal raw."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import wait_for

import seqcheck
from seqcheck import Layout
from seqcheck.core import files
from seqcheck.matrix import definition
from seqcheck.report import console

CELL = '[[cell]]\nname = "c"\ntarget = "reference"\n'
TEN = list(range(1, 11))
ESCAPE = "\x1b]0;title\x07\x1b[2J\r\x9b"


def assert_refused(cli, *words):
    done = cli(*words)
    assert (done.exit_code, "limit" in done.output, "Traceback" in done.output) == (2, True, False)


@pytest.mark.parametrize(
    "words",
    [
        ("check", "reference", "--layout=tp=1000"),
        ("check", "reference", "trl.sft", "--layout=tp=2", "--layout=tp=16,cp=17"),
        ("check", "reference", "--max-examples=1000000000"),
        ("compare", "reference", "--layout=dp=257", "--new=six==1.16.0"),
    ],
)
def test_too_large_a_check_is_refused(cli, words):
    assert_refused(cli, *words)


def test_a_targets_own_layouts_have_the_limit_and_a_layout_as_such_has_none():
    def shard(batch, layout, rank):
        return batch

    with pytest.raises(seqcheck.CannotCheck, match="limit is 256"):
        seqcheck.check(seqcheck.Target(shard, kind="sharder", layouts=["cp=1000"]))
    assert Layout.parse("dp=1024,tp=8").world_size == 8192


@pytest.mark.parametrize(
    "text",
    [
        CELL + 'layout = "tp=1000"',
        CELL + f"layout = {{ {', '.join(f'{axis} = {TEN * 9}' for axis in vars(Layout()))} }}",
        CELL + f"each = [{{ {', '.join(f'o{n} = {TEN}' for n in range(5000))} }}]",
        CELL + f"versions = {{ {', '.join(f'p{n} = ' + repr('gates') for n in range(9))} }}",
        CELL + f"exclude = [{'{ tp = 1 }, ' * 101}]",
        CELL * 10_001,
    ],
    ids=["ranks", "layouts", "settings", "releases", "exclusions", "cells"],
)
def test_too_large_a_matrix_is_refused(cli, text):
    Path("m.toml").write_text(text)
    assert_refused(cli, "matrix", "m.toml", "--list")


def test_a_matrix_at_the_limit_loads(cli):
    Path("m.toml").write_text(CELL + f"each = [{{ a = {TEN}, b = {TEN}, c = {TEN}, d = {TEN} }}]")
    (cell,) = definition.load(Path("m.toml"))
    assert len(cell.points) == cell.searches == definition.MOST_SEARCHES


def test_includes_that_go_too_deep_are_refused(cli):
    for number in range(40):
        Path(f"{number}.toml").write_text(f'include = ["{number + 1}.toml"]')
    assert_refused(cli, "matrix", "0.toml")


READERS = {
    "JSON": [("report", "file"), ("check", "reference", "--known=file")],
    "TOML": [("matrix", "file", "--list")],
    "YAML": [("preflight", "--config=file")],
}


@pytest.mark.parametrize("language", READERS)
def test_too_long_a_file_is_refused(cli, language):
    with Path("file").open("wb") as file:
        file.truncate(files.MOST_BYTES[language] + 1)
    for words in READERS[language]:
        assert_refused(cli, *words)


@pytest.mark.parametrize("levels", [files.DEEPEST, 50_000])
@pytest.mark.parametrize(
    ("language", "nested"),
    [
        ("JSON", lambda n: f'{{"a": {"[" * n}{"]" * n}}}'),
        ("TOML", lambda n: f"a = {'[' * n}{']' * n}"),
        ("TOML", lambda n: f"a{'.a' * n} = 1"),
        ("YAML", lambda n: f"a: {'[' * n}{']' * n}"),
    ],
)
def test_too_deep_a_file_is_refused(cli, language, nested, levels):
    Path("file").write_text(nested(levels))
    for words in READERS[language]:
        assert_refused(cli, *words)
    Path("file").write_text(nested(files.DEEPEST - 1))
    assert "a" in getattr(files, f"read_{language.lower()}")("file", "file")


def test_yaml_merges_that_double_at_each_line_are_refused(cli):
    lines = [f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}" for n in range(60)]
    Path("file").write_text("\n".join(["a0: &a0 {a: 1}", *lines]))
    assert_refused(cli, "preflight", "--config=file")


def test_too_large_a_witness_is_refused(cli):
    witness = {"examples": [{"completion": 10**12}]}
    entry = {"target": "reference", "rule": "pure", "witness": witness}
    Path("known").write_text(json.dumps({"schema": 1, "findings": [entry | {"reason": "r"}]}))
    Path("report").write_text(json.dumps({"schema": 1, "results": [entry | {"status": "failed"}]}))
    assert_refused(cli, "check", "reference", "--known=known")
    assert_refused(cli, "replay", "report")


def assert_spelt_out(text):
    assert r"\x1b" in text and not set(text) & set("\x1b\x07\r\x9b")


@pytest.mark.parametrize(
    "words",
    [
        ("check", f"{ESCAPE}.py:collate"),
        ("check", f"{ESCAPE}.py:collate", f"{ESCAPE}.py:other"),
        ("check", f"--{ESCAPE}"),
        ("list", ESCAPE),
        ("report", ESCAPE),
        ("matrix", "m.toml", "--list"),
        ("matrix", "m.toml", f"--out={ESCAPE}"),
    ],
)
def test_control_characters_in_names_are_spelt_out(cli, words):
    name = json.dumps(f"{ESCAPE}\nFORGED")
    Path("m.toml").write_text(
        f'[[cell]]\nname = {name}\ntarget = "reference"\n'
        f'layout = "tp=2"\nexclude = [{{ tp = 2, reason = {name} }}]'
    )
    output = cli(*words).output_bytes.decode()
    assert_spelt_out(output)
    assert "\nFORGED" not in output


def test_a_name_that_the_terminal_cannot_encode_is_spelt_out(cli):
    Path("m.toml").write_text(CELL.replace('"c"', r'"\u540d"'))
    command = [sys.executable, "-m", "seqcheck", "matrix", "m.toml", "--list"]
    env = os.environ | {"PYTHONIOENCODING": "latin-1"}
    assert rb"\u540d" in subprocess.check_output(command, env=env, timeout=60)


def test_a_log_says_what_is_running_when_a_case_is_slow(capsys, monkeypatch):
    monkeypatch.setattr(console, "QUIET_SECONDS", 0.01)
    said = []
    with console.progress() as progress:
        progress(f"slow{ESCAPE}", 3, 250)
        wait_for(lambda: said.append(capsys.readouterr().err) or "3/250" in said[-1], 10)
    assert_spelt_out(said[-1])
