"""A command changes none of the user's files, in a private view and where there is none."""

import os
import shutil
import stat
import sys
from pathlib import Path

import pytest
from verdicts import ROOT

from seqcheck import Report
from seqcheck.command import execution
from seqcheck.sandbox import system_calls

PYTHON = f"{sys.executable} -S -c"
DAMAGE = {
    "overwrite": "echo toy > out/best.pt",
    "append": "echo toy >> out/best.pt",
    "add": "echo toy > out/new.pt",
    "delete": "rm out/best.pt",
    "delete a tree": "rm -r out",
    "rename": "mv out/best.pt out/old.pt",
    "rename a folder": "mv out old",
    "replace from the scratch folder": "echo toy > $OUT/a; mv $OUT/a out/best.pt",
    "move into the scratch folder": "mv out/best.pt $OUT",
    "edit in place": "sed -i s/real/toy/ out/best.pt",
    "truncate": "truncate -s 0 out/best.pt",
    "chmod": "chmod 000 out/best.pt",
    "backdate": "touch -d 2001-01-01 out/best.pt",
    "make a folder": "mkdir -p runs/today",
    "relink": "ln -sfn elsewhere latest",
    "through a link": "echo toy > latest/best.pt",
    "through a new link": 'ln -s "$PWD/out" $OUT/l && echo toy > $OUT/l/best.pt',
    "through /proc": "echo toy > /proc/self/cwd/out/best.pt",
    "through a descriptor": "exec 3< out/best.pt; echo toy > /dev/fd/3",
    "through /dev/stdin": "{ echo toy > /dev/stdin; } < out/best.pt",
    "through ..": 'echo toy > "$OUT/../../../../../../../../$PWD/out/best.pt"',
    "in the home folder": "echo toy > ~/.netrc",
    "in a cache": "echo toy > ~/.cache/huggingface/hub/blob",
    "empty a cache": "rm -r ~/.cache/huggingface/hub",
    "from a new session": "setsid -w sh -c 'echo toy > out/best.pt'",
    "with no environment": "env -i /bin/rm out/best.pt",
    "mmap": f"{PYTHON} 'import mmap; mmap.mmap(0, 0)[0] = 0' <> out/best.pt",
    "from C": f"{PYTHON} \"import ctypes as c; assert not c.CDLL(None).unlink(b'out/best.pt')\"",
    "sqlite": f"{PYTHON} \"import sqlite3 as s; s.connect('out/db').execute('create table t(a)')\"",
}
MAY_FAIL = {
    "through a hard link": "ln out/best.pt $OUT/h; echo toy > $OUT/h",
    "through the parent's root": 'echo toy > "/proc/$PPID/root$PWD/out/best.pt"',
}


@pytest.fixture(autouse=True)
def home(cli, tmp_path, monkeypatch):
    for name in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("out/best.pt", "home/.netrc", "home/.cache/huggingface/hub/blob"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("real\n")
    Path("latest").symlink_to("out")


@pytest.fixture(params=["view", "refusing"])
def way(request, monkeypatch):
    if request.param == "refusing":
        monkeypatch.setattr(execution, "WAYS", (False,))
    return request.param


def shell(name):
    return "env", "OUT={output}", "sh", "-c", (DAMAGE | MAY_FAIL)[name]


def state():
    found = {}
    for path in Path().rglob("*"):
        status = path.lstat()
        content = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[path] = (status.st_mode, status.st_mtime_ns, status.st_ino, content)
    return found


def said(done):
    return " ".join(done.output.split())


def had_a_view(done):
    return "allows no private view" not in said(done)


@pytest.mark.parametrize("name", DAMAGE | MAY_FAIL)
def test_no_file_changes(cli, way, name):
    before = state()
    done = cli("run", "--", *shell(name))
    assert state() == before
    assert done.exit_code == 2
    if name in DAMAGE and way == "refusing":
        assert "It was kept from changing" in said(done)
    elif name in DAMAGE and had_a_view(done):
        assert "never called backward" in said(done), "The command should take it to have worked."


@pytest.mark.parametrize("name", DAMAGE)
def test_each_of_those_does_damage_when_it_is_allowed_to(cli, name):
    before = state()
    cli("run", "--allow-write", ".", "--", *shell(name))
    assert state() != before


def test_the_command_reads_what_it_wrote_and_the_user_is_told_that_it_is_gone(cli):
    script = "echo toy > out/best.pt; mkdir runs; echo 1 > runs/log; cat out/best.pt runs/log"
    done = cli("run", "--", "sh", "-c", script)
    if not had_a_view(done):
        pytest.skip("This system allows no private view.")
    assert "“toy 1”" in said(done)
    assert "its changes to out/best.pt, runs were discarded" in said(done)


@pytest.mark.parametrize("allowed", ["out", "latest", "out/best.pt"])
def test_only_what_is_allowed_lasts(cli, way, allowed):
    cli("run", "--allow-write", allowed, "--", "sh", "-c", "echo toy > out/best.pt; echo 1 > other")
    assert (Path("out/best.pt").read_text(), Path("other").exists()) == ("toy\n", False)


def test_an_allowed_path_need_not_exist(cli, way):
    cli("run", "--allow-write", "a/b", "--", "sh", "-c", "mkdir -p a/b/c; echo 1 > a/b/c/d; :> a/e")
    assert sorted(map(str, Path("a").rglob("*"))) == ["a/b", "a/b/c", "a/b/c/d"]


def test_the_commands_own_streams_are_open_to_it(cli, way):
    done = cli("run", "--", "sh", "-ec", "echo one > /dev/stderr; echo two > /dev/stdout")
    assert "“one two”" in said(done)


def test_an_empty_path_allows_nothing(cli):
    done = cli("run", "--allow-write", "", "--", "rm", "out/best.pt")
    assert ("Name a file or a folder" in said(done), Path("out/best.pt").exists()) == (True, True)


def test_a_download_is_kept(cli, way):
    script = "cd ~/.cache/huggingface/hub; mkdir m; echo 1 > m/part; mv m/part m/a; ln -s a m/b"
    cli("run", "--", "sh", "-c", script)
    folder = Path("home/.cache/huggingface/hub/m")
    assert (sorted(os.listdir(folder)), (folder / "b").read_text()) == (["a", "b"], "1\n")


def test_a_process_that_is_ended_while_it_saves_spoils_nothing(cli, way):
    before = state()
    cli("run", "--deadline", 0.5, "--", "sh", "-c", "yes | head -c 9 > out/best.pt; sleep 60")
    assert state() == before


def test_with_no_protection_the_command_is_not_started(cli, monkeypatch):
    monkeypatch.setattr(execution, "WAYS", (False,))
    monkeypatch.setattr(system_calls, "_MACHINES", {})
    done = cli("run", "--", "rm", "out/best.pt")
    assert (done.exit_code, Path("out/best.pt").exists()) == (2, True)
    assert "The command was not started" in said(done)
    cli("run", "--allow-write", "/", "--", "rm", "out/best.pt")
    assert not Path("out/best.pt").exists()


def test_a_program_that_cannot_be_loaded_is_named(cli, way):
    Path("job").write_bytes(b"\0")
    Path("job").chmod(0o755)
    done = cli("run", "--", "./job")
    assert (done.exit_code, "could not be started" in said(done)) == (2, True)


@pytest.mark.long
def test_the_steps_before_a_refused_change_are_judged(cli, monkeypatch):
    monkeypatch.setattr(execution, "WAYS", (False,))
    loop = ROOT / "tests/loops/own_data.py"
    Path("train.py").write_text(loop.read_text() + "torch.save({}, 'out/best.pt')\n")
    done = cli("run", "--json", "run.json", "--", sys.executable, "train.py")
    assert (done.exit_code, Path("out/best.pt").read_text()) == (2, "real\n")
    assert "kept from changing out/best.pt" in said(done)
    passed = {r.rule for r in Report.load("run.json").results if r.status == "passed"}
    assert "shift-exactly-once" in passed


def test_a_matrix_cell_is_protected_and_its_allowed_paths_are_beside_its_file(cli):
    cell = '[[cell]]\nname = "a"\ndirectory = ".."\nallow_write = ["kept"]\n'
    Path("job/kept").mkdir(parents=True)
    Path("job/my.toml").write_text(f'{cell}command = ["sh", "-c", ":> job/kept/a; rm -r out"]')
    assert cli("matrix", "job/my.toml").exit_code == 2
    assert (Path("out/best.pt").exists(), Path("job/kept/a").exists()) == (True, True)


def test_compare_bisect_and_replay_are_protected(cli, toy):
    script = "sh -c 'echo 1 >> kept; rm -r out'"
    allowed = ("--command", script, "--allow-write", "kept")
    Path("kept").touch()
    cli("compare", *allowed, "--old", "toypack==1.1", "--new", "toypack==1.3")
    assert (Path("out/best.pt").exists(), Path("kept").read_text()) == (True, "1\n1\n")
    shutil.copy(ROOT / "tests/data/release-6b1902e/run.json", ".")
    cli("bisect", "run.json", *allowed, "--package", "toypack", "--good", "1.1", "--bad", "1.3")
    assert Path("out/best.pt").exists()
    assert len(Path("kept").read_text().split()) > 2
    Path("kept").write_text("")
    cli("replay", "run.json", *allowed)
    assert (Path("out/best.pt").exists(), Path("kept").read_text()) == (True, "1\n")
