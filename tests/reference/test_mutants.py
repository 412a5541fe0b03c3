"""The mutation harness tells a wrong mutant from a harmless one, and from one that does nothing."""

import json
import subprocess
import sys

import pytest
from verdicts import ROOT


@pytest.mark.long
def test_the_mutants_of_the_stages_meet_their_fates(tmp_path):
    script, out = ROOT / "benchmarks/mutants/run.py", tmp_path / "fates.json"
    subprocess.run([sys.executable, script, "--file=stages.py", f"--json={out}"], timeout=900)
    fates = {row["change"]: (row["effect"], row["verdict"]) for row in json.loads(out.read_text())}
    assert fates["stage == 0  ->  stage != 0"] == ("output", "failed")
    assert fates["False  ->  True"] == ("output", "survived")
    assert fates["if not 0 <= virtual_stage < virtual_stages:  ->  if False:"] == ("refusal", None)
