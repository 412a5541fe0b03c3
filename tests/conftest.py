from pathlib import Path

import pytest
import toy_index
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


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    with toy_index.serving() as (url, asked):
        yield url, asked, tmp_path_factory.mktemp("cache")


@pytest.fixture
def toy(cli, index, monkeypatch):
    """Makes the toy index the only one, and gives the paths that it is asked for."""
    url, asked, cache = index
    for name in ("UV_INDEX_URL", "UV_INDEX", "UV_EXTRA_INDEX_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("UV_DEFAULT_INDEX", url)
    monkeypatch.setenv("UV_CACHE_DIR", str(cache / "uv"))
    monkeypatch.setenv("SEQCHECK_CACHE", str(cache))
    Path("mine.py").write_text(toy_index.COLLATOR)
    asked.clear()
    return asked
