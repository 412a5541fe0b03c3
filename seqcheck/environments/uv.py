"""Calls uv, with the user's own index settings, and turns its failures into plain messages."""

import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path

from seqcheck.core.errors import CannotCheck
from seqcheck.environments.pins import ANY_PYTHON, FOR_A_GPU, SHARED, name_of

DEADLINE = 1800
WITHOUT_SHARED = ("--excludes", "excludes.txt")
"""The arguments that leave out the packages which are the user's own, or are for a GPU."""
WITH_NUMPY = ("--excludes", "excludes-but-numpy.txt")
_EXCLUDED = "\n".join(SHARED + FOR_A_GPU)
_EXCLUDES = {WITHOUT_SHARED[1]: _EXCLUDED, WITH_NUMPY[1]: _EXCLUDED.replace("numpy\n", "")}
_NO_NETWORK = re.compile(
    r"failed to (fetch|connect|download)|error sending request|dns error|network|offline|timed out",
    re.I,
)


def run(*arguments: str | Path, wanted: str, files: Mapping[str, str] = {}) -> str:
    """Run `uv pip` beside these files, and return its output. `wanted` names packages in errors."""
    from uv import find_uv_bin

    variables = {"DS_BUILD_OPS": "0"} | dict(os.environ)
    if "PIP_INDEX_URL" in variables and "UV_INDEX_URL" not in variables:
        variables.setdefault("UV_DEFAULT_INDEX", variables["PIP_INDEX_URL"])
    flags = ("--python", sys.executable, "--color", "never", "--quiet")
    command = [find_uv_bin(), "pip", *arguments, *flags]
    try:
        # In a folder of its own, so that the constraints of the user's project do not apply.
        with tempfile.TemporaryDirectory() as folder:
            for name, text in {**_EXCLUDES, **files}.items():
                Path(folder, name).write_text(text)
            done = subprocess.run(
                command,
                env=variables,
                cwd=folder,
                capture_output=True,
                text=True,
                timeout=DEADLINE,
                stdin=subprocess.DEVNULL,
            )
    except subprocess.TimeoutExpired:
        raise CannotCheck(
            f"Installing {wanted} took over {DEADLINE} s. Check the network."
        ) from None
    if not done.returncode:
        return done.stdout
    stderr = " ".join(re.sub(r"[×╰├│─▶]", " ", done.stderr).split())  # noqa: RUF001
    if refusal := re.search(r"401 Unauthorized|403 Forbidden", stderr):
        raise CannotCheck(
            f"Cannot install {wanted}: the package index answered {refusal[0]}. Give uv "
            "credentials that it accepts, in UV_DEFAULT_INDEX or in ~/.netrc."
        )
    if _NO_NETWORK.search(stderr):
        raise CannotCheck(
            f"Cannot install {wanted}: the package index is out of reach. Connect to it once; "
            f"the environment is then cached. uv said: {stderr[:300]}"
        )
    if "no version of" in stderr or "not found in the" in stderr:
        raise CannotCheck(
            f"There is no release {wanted} on the package index. Check the name and the version."
        )
    raise CannotCheck(
        f"Cannot install {wanted}. Choose releases that go together. uv said: {stderr[:900]}"
    )


def lock(requirement: str, python: str | None, *more: str) -> str:
    """Return a lock file for one package alone, resolved for the `python` version if one is given.

    Its `requires-python` is removed, so that this Python can install whichever wheel fits it.
    """
    command = ("compile", "pin.in", "--no-deps", "--format", "pylock.toml")
    for_python = ("--universal", "--python-version", python) if python else ()
    text = run(*command, *for_python, *more, wanted=requirement, files={"pin.in": requirement})
    return re.sub(r"(?m)^requires-python.*$", "", text)


def released(pin: str) -> datetime | None:
    """Return when a release's last file was uploaded, if the index says."""
    (package,) = tomllib.loads(lock(pin, ANY_PYTHON.get(name_of(pin))))["packages"]
    files = [*package.get("wheels", ()), package.get("sdist", {})]
    return max((file["upload-time"] for file in files if "upload-time" in file), default=None)
