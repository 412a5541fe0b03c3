"""axolotl and ms-swift show the findings that the docs give, with seqcheck and without."""

import subprocess
import sys
from pathlib import Path

import pytest
from verdicts import ROOT


@pytest.mark.long
def test_make_downstream_finds_what_it_expects():
    tools = Path(sys.executable).parent
    command = ["make", "--old-file=setup", f"BIN={tools}", "downstream"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
