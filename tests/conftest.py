import pytest
from click.testing import CliRunner
from hypothesis import settings

from seqcheck.cli import seqcheck

settings.register_profile("seeded", derandomize=True, database=None, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Runs the command line in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda *words: CliRunner().invoke(seqcheck, [str(word) for word in words])
