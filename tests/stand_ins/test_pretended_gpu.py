"""The pretended GPU changes no mathematics: each collective, generator and move is as defined."""

import json
import subprocess
import sys

import on_pretended_gpus
import pytest


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, on_pretended_gpus.__file__, folder], check=True, timeout=300)
    return [json.loads(file.read_text()) for file in folder.glob("*.json")]


@pytest.mark.parametrize("check", on_pretended_gpus.CHECKS)
def test_on_three_ranks(errors, check):
    found = [of_rank[check] for of_rank in errors]
    assert found == [""] * 3, max(found)
