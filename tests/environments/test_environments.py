"""`--with`, on small real packages from the index."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
from toy_index import serving
from verdicts import ROOT

import seqcheck
from seqcheck.core.errors import CannotCheck
from seqcheck.environments.activating import HIDDEN
from seqcheck.environments.building import Environment, environment
from seqcheck.environments.pins import mentioned_in
from seqcheck.environments.releases import pins_from

COLLATOR = """
import requests, urllib3

def collate(rows):
    raise KeyError(f"{requests.__version__} with {urllib3.__version__}")
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SEQCHECK_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/environments"


def building(*pins):
    code = f"from seqcheck.environments.building import *; environment({pins}, (), print)"
    return subprocess.Popen(
        [sys.executable, "-c", code], stdout=subprocess.DEVNULL, start_new_session=True
    )


def folders(cache):
    return [path.name for path in cache.iterdir() if path.is_dir()]


def test_dependencies_are_as_old_as_the_pin_and_nothing_else_changes(cli):
    before = {d.name: d.version for d in metadata.distributions()}
    Path("mine.py").write_text(COLLATOR)
    done = cli(
        "check",
        "mine.py:collate",
        "--with",
        "requests==2.31.0",
        "--max-examples=2",
        "--set=container=list",
        "--json",
        "r.json",
    )
    assert "2.31.0 with 2.0.2" in done.output
    assert json.loads(Path("r.json").read_text())["results"][-1]["pins"] == ["requests==2.31.0"]
    assert {d.name: d.version for d in metadata.distributions()} == before


def test_with_several_pins_the_latest_sets_the_date():
    overlay = environment(("idna==3.7", "requests==2.31.0"), (), print).overlay
    assert (overlay / "urllib3-2.2.1.dist-info").is_dir()


def test_two_builds_at_once_give_one_environment(cache):
    assert [
        process.wait(120) for process in [building("six==1.16.0"), building("six==1.16.0")]
    ] == [0, 0]
    (only,) = folders(cache)
    assert (cache / only / "site-packages/six.py").is_file()


def test_an_interrupted_build_is_never_used(cache):
    process, deadline = building("six==1.16.0"), time.monotonic() + 60
    while not list(cache.glob("*.partial-*")) and time.monotonic() < deadline:
        time.sleep(0.002)
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    assert ["partial" in name for name in folders(cache)] == [True]
    assert (environment(("six==1.16.0",), (), print).overlay / "six.py").is_file()
    assert ["partial" in name for name in folders(cache)] == [False]


def test_an_unknown_version_is_named(cli):
    done = cli("check", "trl.sft", "--with", "trl==0.0.999")
    assert (done.exit_code, "There is no release trl==0.0.999" in done.output) == (2, True)


def test_without_a_network_only_cached_environments_work(cli, monkeypatch):
    built = environment(("six==1.16.0",), (), print)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed.getsockname()[1]}/simple")
        monkeypatch.setenv("UV_HTTP_RETRIES", "0")
        done = cli("check", f"{ROOT}/examples/collators.py:Padded", "--with", "six==1.15.0")
        assert environment(("six==1.16.0",), (), print) == built
    assert (done.exit_code, "the package index is out of reach" in done.output) == (2, True)


def test_an_override_of_a_pin_is_refused(cli, cache, monkeypatch):
    Path("overrides.txt").write_text("six==1.15.0")
    monkeypatch.setenv("UV_OVERRIDE", str(Path("overrides.txt").absolute()))
    with pytest.raises(CannotCheck, match=r"six==1.16.0 was asked for, and uv installed 1.15.0"):
        environment(("six==1.16.0",), (), print)
    assert folders(cache) == []


@pytest.mark.parametrize("status", [401, 403])
def test_an_index_that_refuses_is_not_taken_for_a_missing_one(monkeypatch, status):
    with (
        serving(refusing=status) as (url, _),
        pytest.raises(CannotCheck, match=f"answered {status}"),
    ):
        monkeypatch.setenv("UV_DEFAULT_INDEX", url)
        environment(("toybase==1",), (), print)


def distribution(folder, name, version, *needs):
    (info := folder / f"{name}-{version}.dist-info").mkdir(parents=True)
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {n}" for n in needs)]
    (info / "METADATA").write_text("\n".join(lines))
    (info / "RECORD").write_text(f"{name}/__init__.py,,\n")
    (folder / name).mkdir()
    (folder / name / "__init__.py").touch()


@pytest.mark.parametrize(
    ("version", "needs", "is_kept"),
    [
        ("9", "torch", True),
        ("1", "transformers>=4,<5", True),
        ("1", "transformers>=5", False),
        ("1", "transformers", False),
        ("9", "transformers>=4,<5", False),
    ],
)
def test_a_pin_hides_no_package_that_fits_it_on_a_gpu(
    tmp_path, monkeypatch, version, needs, is_kept
):
    distribution(tmp_path / "overlay", "transformers", "4.50", 'fast-kernel<2; extra == "fast"')
    distribution(tmp_path / "installed", "fast_kernel", version, needs)
    monkeypatch.syspath_prepend(tmp_path / "installed")
    pinned = Environment(overlay=tmp_path / "overlay")
    hidden = [pinned.variables(on_gpu=on_gpu)[HIDDEN].split() for on_gpu in (False, True)]
    assert ["fast_kernel" in names for names in hidden] == [True, not is_kept]


@pytest.mark.parametrize(("wanted", "is_hidden"), [("trl==0.1", True), ("trl>=0.1", False)])
def test_a_library_is_hidden_from_a_pin_that_wants_another_release(tmp_path, wanted, is_hidden):
    distribution(tmp_path, "trainer", "1", f'{wanted}; extra == "rl"')
    hidden = Environment(overlay=tmp_path).variables(on_gpu=True)[HIDDEN].split()
    assert ("trl" in hidden) == is_hidden


def test_an_option_names_the_library_that_it_turns_on():
    assert mentioned_in("trl sft --use_peft") == {"peft"}
    assert mentioned_in("distributed_type: DEEPSPEED") == {"deepspeed"}
    assert mentioned_in("trl sft --packing") == set()


def test_a_bare_name_and_a_requirements_file_become_pins(toy):
    Path("requirements.txt").write_text("# Ours.\ntoypack>=1.1,<1.4\ntorch\n")
    assert pins_from(["toybase", "requirements.txt"]) == ("toybase==3", "toypack==1.3")
    with pytest.raises(CannotCheck, match="no requirements file"):
        seqcheck.check("reference", pins="missing.txt")
