"""Installed outside the checkout, from a wheel and from a git URL."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from verdicts import ROOT


def run(*words, cwd, **options):
    return subprocess.run(words, cwd=cwd, text=True, capture_output=True, timeout=300, **options)


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_an_installed_seqcheck_checks_a_users_file(tmp_path, source):
    clone = tmp_path / "clone"
    shutil.copytree(
        ROOT / "seqcheck", clone / "seqcheck", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    if source == "wheel":
        run(sys.executable, "-m", "uv", "build", "--wheel", "-o", tmp_path, cwd=clone, check=True)
        (what,) = tmp_path.glob("*.whl")
    else:
        for words in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-m", "t"],
        ):
            run("git", *words, cwd=clone, check=True)
        what = f"git+{clone.as_uri()}"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=tmp_path, check=True)
    python = tmp_path / "venv/bin/python"
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-compile",
        what,
        cwd=tmp_path,
        check=True,
    )
    shutil.rmtree(clone)
    # The dependencies are borrowed. A .pth file does not follow the editable install among them.
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/collators.py", tmp_path / "mine.py")
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    where = run(
        python, "-c", "import seqcheck; print(seqcheck.__file__)", cwd=tmp_path, env=variables
    )
    assert where.stdout.startswith(str(packages))
    done = run(
        "venv/bin/seqcheck",
        "check",
        "mine.py:padding_free",
        "--max-examples=20",
        "--set=container=list",
        cwd=tmp_path,
        env=variables,
    )
    assert (done.returncode, "FAILED no-cross-document-target" in done.stdout) == (1, True)
    listed = run("venv/bin/seqcheck", "matrix", "--list", "--only=sp", cwd=tmp_path, env=variables)
    assert "sp=2 accelerate" in listed.stdout
    assert not (tmp_path / ".hypothesis").exists()
