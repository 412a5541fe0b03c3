"""What a target imports, and how its import ends, changes no verdict and no other target."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
from isolation import QUICK, causes, cell, write
from isolation import no_process_outlives_the_check as no_process_outlives_the_check

import seqcheck
from seqcheck import Report


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("os._exit(0)", "exited with code 0"),
        ("sys.exit(0)", "SystemExit: 0"),
        ("leave_a_child(); ctypes.string_at(0)", "SIGSEGV"),
        ("swallow_everything()", "still running"),
        ("input()", "EOFError"),
    ],
)
def test_an_import_that_does_not_finish_is_an_error(cli, monkeypatch, code, says):
    if says == "still running":
        monkeypatch.setattr("seqcheck.processes.launch.LEAST_IMPORT_SECONDS", 0.5)
    done = cli("check", write(on_import=code), "--deadline=0.1")
    assert (done.exit_code, "mine.py does not import" in done.output) == (2, True), done.output
    assert says in done.output


def test_an_option_may_be_an_enum_that_only_the_target_has(cli):
    side = "import enum, seqcheck\nSide = enum.StrEnum('Side', ['left', 'right'])"
    write(side, "assert isinstance(side, Side); rows = rows[: 1 if side is Side.right else None]")
    source = Path("mine.py").read_text().replace("collate(rows)", "collate(rows, side)")
    Path("mine.py").write_text(f"{source}t = seqcheck.Target(collate, options={{'side': [*Side]}})")
    assert cli("check", "mine.py:t", *QUICK).exit_code == 1
    assert [r.trigger for r in Report.load("report.json").failures] == [{"side": "right"}]


def test_two_targets_each_get_their_own_module_of_one_name(cli):
    for folder, kept in (("right", None), ("wrong", 1)):
        write("from limits import KEPT", "rows = rows[:KEPT]", f"{folder}/mine.py")
        Path(folder, "limits.py").write_text(f"KEPT = {kept}")
    for order in (("right", "wrong"), ("wrong", "right")):
        cli("check", *(f"{folder}/mine.py:collate" for folder in order), *QUICK)
        assert {r.target for r in Report.load("report.json").failures} == {"wrong/mine.py:collate"}


def test_a_module_of_the_callers_does_not_stand_in_for_the_one_beside_the_target(monkeypatch):
    target = write("from limits import KEPT", "rows = rows[:KEPT]", "wrong/mine.py")
    Path("wrong/limits.py").write_text("KEPT = 1")
    Path("limits.py").write_text("KEPT = None")
    Path("wrong/numpy.py").write_text("raise SystemError")
    monkeypatch.syspath_prepend(Path.cwd())
    callers = importlib.import_module("limits")
    try:
        assert seqcheck.check(target, max_examples=4, settings={"container": "list"}).exit_code == 1
    finally:
        assert sys.modules.pop("limits") is callers


def test_an_import_that_hangs_in_a_call_still_fails(cli, monkeypatch):
    monkeypatch.setattr("seqcheck.processes.world.import_limit", lambda _: 0.2)
    Path("stuck.py").write_text("import time; time.sleep(600)")
    done = cli("check", write(on_call="if len(rows) == 3: import stuck"), *QUICK, "--deadline=0.2")
    assert (done.exit_code, causes()) == (1, {("no-crash", "hung")})


def test_a_missing_import_is_blamed_on_the_function_that_asked(cli):
    cli("check", write(on_call="if len(rows) == 3: import absent"), *QUICK)
    assert causes() == {("no-crash", "ModuleNotFoundError in collate")}


def test_a_deadline_does_not_count_imports(cli):
    Path("heavy.py").write_text("import time; time.sleep(1.5)")
    assert cli("check", write(on_call="import heavy"), *QUICK, "--deadline=1").exit_code == 0


def test_a_target_without_torch_does_not_import_it():
    target = write(on_call="assert 'torch' not in sys.modules")
    code = (
        f"import sys, seqcheck; seqcheck.check({target!r}, max_examples=30).raise_for_failures(); "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_one_seed_gives_the_same_cases_whatever_else_was_imported():
    target = write("import own", "with open('rows', 'a') as seen: print(rows, file=seen)")
    Path("own").mkdir()
    Path("own/__init__.py").touch()
    Path("own/model.py").write_text("SIZES = 77, 311\ndef build():\n    import torch")
    seen = []
    for hash_seed, first in enumerate(("os", "hypothesis, own.model")):
        code = f"import {first}, seqcheck; seqcheck.check({target!r}, max_examples=30, seed=5)"
        variables = os.environ | {"PYTHONHASHSEED": str(hash_seed)}
        subprocess.run([sys.executable, "-c", code], check=True, timeout=120, env=variables)
        seen.append(Path("rows").read_text().splitlines())
        Path("rows").unlink()
    assert len(seen[0]) > 30
    assert seen[0] == seen[1]


@pytest.mark.parametrize(
    ("on_import", "on_call", "before", "after"),
    [
        ("import outer", "rows = rows[: outer.inner.KEPT]", "KEPT = None", "KEPT = 1"),
        ("", "import outer; rows = rows[: outer.inner.KEPT]", "KEPT = None", "KEPT = 1"),
        (
            "import runpy",
            "rows = rows[: runpy.run_path('inner.py')['KEPT']]",
            "KEPT = None",
            "KEPT = 1",
        ),
        ("", "if len(rows) == 1: import inner", "import os; os._exit(0)", ""),
        ("", "if len(rows) == 1: import inner", "not Python at all", ""),
    ],
)
def test_resuming_notices_an_edit_to_an_imported_module(cli, on_import, on_call, before, after):
    matrix = cell(write(on_import, f"open('ran', 'w').close()\n{on_call}"))
    Path("outer.py").write_text("import inner")
    Path("inner.py").write_text(before)
    first = cli("matrix", matrix).exit_code
    Path("ran").unlink()
    assert (cli("matrix", matrix, "--resume").exit_code, Path("ran").exists()) == (first, False)
    Path("inner.py").write_text(after)
    assert (first, cli("matrix", matrix, "--resume").exit_code) == ((0, 1) if after else (1, 0))
