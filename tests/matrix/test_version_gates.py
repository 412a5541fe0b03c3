"""`versions = "gates"` finds the releases that a target's own source compares against."""

from pathlib import Path

import pytest

from seqcheck.matrix import definition
from seqcheck.matrix.plan import plan
from seqcheck.matrix.version_checks import own_files, version_checks
from seqcheck.processes.hardware import Hardware


def checks(tmp_path, source):
    (tmp_path / "mine.py").write_text(source)
    return [tuple(vars(check).values()) for check in version_checks([tmp_path / "mine.py"])]


@pytest.mark.parametrize(
    "source",
    [
        "import accelerate\nif Version(accelerate.__version__) >= Version('1.7.0'): ...",
        "import accelerate\nold = version.parse(accelerate.__version__) < version.parse('1.7.0')",
        "import accelerate as a\nok = V('1.7.0') <= V(a.__version__)",
        "from accelerate import __version__ as v\nok = parse(v) >= parse('1.7.0')",
        "ok = is_accelerate_available('1.7.0')",
        "ok = is_accelerate_available(min_version='1.7.0')",
        "ok = is_accelerate_version('>=', '1.7.0')",
        "require_version('accelerate>=1.7.0')",
        "ok = compare_versions('accelerate', '<', '1.7.0')",
        "ok = Version(metadata.version('accelerate')) in SpecifierSet('>=1.7.0')",
        "NEW = '1.7.0'\nHAVE = metadata.version('accelerate')\nok = V(HAVE) >= V(NEW)",
        "def have(): return V(metadata.version('accelerate'))\nok = have() >= V('1.7.0')",
        "import accelerate\nok = tuple(map(int, accelerate.__version__.split('.'))) >= (1, 7, 0)",
    ],
)
def test_each_way_to_ask_gives_the_same_gate(tmp_path, source):
    assert checks(tmp_path, source) == [("accelerate", "1.7.0", False)]


@pytest.mark.parametrize("operator", [">", "<=", "==", "!="])
def test_some_comparisons_change_after_their_release(tmp_path, operator):
    source = f"import peft\nok = V(peft.__version__) {operator} V('0.9')"
    assert checks(tmp_path, source) == [("peft", "0.9", True)]


@pytest.mark.parametrize(
    "source",
    [
        "import torch\nok = torch.__version__ >= '2.4'",  # It cannot be pinned.
        "import sys\nok = sys.version_info >= (3, 12)",
        "import accelerate\nok = accelerate.scale > 1.5 and config.name == 'llama-3.1'",
        "# is_accelerate_available('1.7.0')",
        "def broken(:",
    ],
)
def test_other_numbers_are_no_gates(tmp_path, source):
    assert checks(tmp_path, source) == []


def test_the_users_imported_modules_are_read_and_no_others(tmp_path):
    (tmp_path / "pkg").mkdir()
    sources = {
        "mine.py": "import json, beside\nfrom pkg import inner",
        "beside.py": "import mine",
        "unused.py": "",
        "pkg/__init__.py": "",
        "pkg/inner.py": "from .compat import NEW",
        "pkg/compat.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    found = {str(file.relative_to(tmp_path)) for file in own_files(f"{tmp_path}/mine.py")}
    assert found == sources.keys() - {"unused.py"}


def cells(source, versions):
    Path("mine.py").write_text(f"import toypack\n{source}\ndef collate(rows): ...")
    Path("m.toml").write_text(
        f'[[cell]]\nname = "c"\ntarget = "mine.py:collate"\nversions = {versions}'
    )
    return plan(definition.load(Path("m.toml")), Hardware())


@pytest.mark.parametrize("versions", ['"gates"', '{ toypack = "gates" }'])
@pytest.mark.parametrize(
    ("comparison", "releases"),
    [
        (">= V('1.2')", ["1.1", "1.2", "2.0"]),
        ("== V('1.2')", ["1.1", "1.2", "1.3", "2.0"]),
        ("< V('1.7')", ["1.4", "1.10", "2.0"]),  # There is no 1.7, and 1.5 needs a later Python.
    ],
)
def test_a_matrix_runs_both_sides_of_each_comparison(toy, versions, comparison, releases):
    pins = [e.cell.pins for e in cells(f"NEW = V(toypack.__version__) {comparison}", versions)]
    assert pins == [(f"toypack=={release}.0",) for release in releases]


def test_gates_of_a_target_that_has_none_are_refused(toy):
    (cell,) = cells("", '"gates"')
    assert "compares the version of no package" in cell.error
