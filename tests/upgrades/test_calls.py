"""`call-compatible`: the recorded calls, and `seqcheck calls`."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from seqcheck import CannotCheck, Report, Result
from seqcheck.core.downstream import DownstreamCall
from seqcheck.search.outcomes import judge_calls
from seqcheck.targets.downstream_calls import bound

UPSTREAM = {
    "up/core/__init__.py": "from up.core.api import *\nfrom up.core import api\nalias = api",
    "up/core/moved.py": "__getattr__, __dir__ = (lambda name: print), list",
    "up/core/api.py": """
import collections, dataclasses, functools

FIRST, SECOND = 1, 2

def cut(batch, hybrid, group=None, /, *, size=1): ...
def anything(*args, **kwargs): ...
def marked(function):
    return function
def renaming(function):
    return lambda old: function(new=old)
@marked
def plain(new): ...
@renaming
def renamed(new): ...

class Base:
    def __init__(self, size): ...
    def step(self, batch): ...
    @classmethod
    def load(cls, path): ...
    @staticmethod
    def size_of(batch): ...
class Child(Base): ...
class Foreign(collections.Counter): ...
@dataclasses.dataclass
class Config:
    width: int
@dataclasses.dataclass
class Wider(Config):
    depth: int = 1
""",
}

USES = [
    "from up.core import cut; cut(1, 2, size=3)",
    "from up.core import cut; cut(1)",
    "from up.core import cut as c; c(1, 2, group=3)",
    "from up.core import cut; cut(*[1, 2])",
    "from up.core import cut; cut(1, 2, gone=1, **{})",
    "from up.core import gone",
    "from up.core.api import SECOND, anything; anything(1, a=2)",
    "from up.core.moved import whatever; whatever(1)",
    "import up.core.gone",
    "import up.core.api; up.core.api.cut(1, 2, 3, 4)",
    "import up.core.api as api; api.THIRD",
    "from up.core import alias; alias.cut()",
    "from up.core import alias; alias.cut(1, 2)",
    "from up.core import plain; plain(old=1)",
    "from up.core import Child; Child(1); Child.load('p'); Child.size_of(1); Child.step(0, 1)",
    "from up.core import Child; Child()",
    "from up.core import Child; Child.load()",
    "from up.core import Child; Child.gone()",
    "from up.core import Foreign; Foreign(a=1); Foreign.most_common",
    "from up.core import Wider; Wider(1, depth=2)",
    "from up.core import Wider; Wider(depth=2)",
    "from up.core import Child\nclass A(Child):\n  def __init__(self): super().__init__(1)\nA()",
    "from up.core import Child\nclass A(Child):\n  def f(self): super().step()\nA(1).f()",
    "from up.core import cut\ndef f(cut): cut()\nf(list)",
    "from up.core import cut\ndef cut(): ...\ncut()",
    "def f(): cut()\nfrom up.core import cut\nf()",
    "try:\n  from up.core import gone\nexcept ImportError:\n  gone = None",
    "try:\n  from up.core import cut\nexcept ImportError:\n  cut = None\ncut()",
    "from up.core import renamed; renamed(old=1)",
    "import typing\nif typing.TYPE_CHECKING:\n  from up.core import gone",
    "from up.core import api\nif hasattr(api, 'gone'):\n  api.gone()",
]
RUN_EACH = """
import pathlib
for file in pathlib.Path("down").iterdir():
    try:
        exec(file.read_text(), {})
    except (TypeError, ImportError, AttributeError):
        print("FAILS", file)
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_it_fails_exactly_the_uses_that_python_does(cli):
    write({f"checkout/{name}": text for name, text in UPSTREAM.items()})
    write({f"down/use_{index}.py": text for index, text in enumerate(USES)})
    ran = subprocess.check_output(
        [sys.executable, "-c", RUN_EACH], env=os.environ | {"PYTHONPATH": "checkout"}, text=True
    )
    failing = {line.split()[1] for line in ran.splitlines() if line.startswith("FAILS")}
    done = cli("calls", "down", "--against", "checkout", "--json", "r.json")
    results = Report.load("r.json").results
    assert done.exit_code == 1 and len(failing) > 12
    assert {r.trigger["file"] for r in results if r.status == "failed"} == failing
    assert len([r for r in results if r.status == "warned"]) == 4
    assert "down/use_22.py:3: call to up.core.Child.step. TypeError: missing" in done.output


def test_a_lazy_package_is_held_to_the_names_that_it_declares(cli):
    write({"mine.py": "from trl import pack_dataset, truncate_dataset\npack_dataset(1, length=2)"})
    done = cli("calls", "mine.py", "--against", Path(find_spec("trl").origin).parent)
    assert "FAILED mine.py:1: import of trl.truncate_dataset." in done.output
    assert "FAILED mine.py:2: call to trl.pack_dataset. TypeError" in done.output
    assert "2 failed" in done.output


def test_neither_side_is_run_and_an_unread_file_is_no_pass(cli):
    marks = "open('ran', 'w')\n"
    write({"checkout/up.py": f"{marks}def f(): ...", "down/a.py": f"{marks}import up\nup.f()"})
    assert cli("calls", "down", "--against", "checkout").exit_code == 0
    write({"down/b.py": "def ("})
    done = cli("calls", "down", "--against", "checkout")
    assert (done.exit_code, "down/b.py was not read. SyntaxError" in done.output) == (2, True)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["dwon", "--against", "checkout"], "There is no folder dwon"),
        (["down", "--against", "./chekout"], "There is no file or folder ./chekout"),
        (["down", "--against", "broken"], "The upstream cannot be read"),
        (["down", "--against", "checkout"], "down imports nothing from it"),
    ],
)
def test_it_says_when_there_is_nothing_to_judge(cli, words, says):
    write({"checkout/up.py": "", "down/a.py": "import other", "broken/other.py": "def ("})
    done = cli("calls", *words)
    assert (done.exit_code, says in done.output) == (2, True)


def test_a_recorded_call_fails_only_for_the_release_that_is_named():
    calls = bound(
        DownstreamCall(
            package="down", first=v, last=f"{v}.9", function=f, positional=("text",), keywords=k
        )
        for v, f, k in (
            ("1", "shlex.split", ("posix",)),
            ("2", "shlex.split", ("x",)),
            ("3", "shlex.x", ()),
        )
    )

    def statuses(**settings):
        base = Result(target="t", rule="", status="passed", settings=settings)
        return [result.status for result in judge_calls(base, calls)]

    assert statuses() == statuses(downstream="down==1.2") == ["passed", "warned", "warned"]
    assert statuses(downstream="Down==2.2") == ["passed", "failed", "warned"]
    with pytest.raises(CannotCheck, match="No call of down==4 is recorded"):
        statuses(downstream="down==4")


@pytest.mark.long
@pytest.mark.parametrize(
    ("core", "bridge"), [("0.17.1", "0.4.2"), ("0.18.0", "0.6.2"), ("0.21.0", "0.8.0")]
)
def test_each_form_of_bridges_call_binds_to_its_own_core(cli, core, bridge):
    pin, check = f"megatron-core=={core}", ("check", "megatron.batch", "--max-examples", 1)
    cli(*check, "--layout", "dp=1", "--with", pin, "--json", "r.json")
    forms = [r for r in Report.load("r.json").results if r.rule == "call-compatible"]
    assert sorted(result.status for result in forms) == ["passed", "warned", "warned"]
    for result in forms:
        release = result.trigger["call"].split()[-1]
        read = cli("calls", f"megatron-bridge=={release}", "--against", pin).output
        lines = [line for line in read.splitlines() if "/training/gpt_step.py" in line]
        breaks = any("get_batch_on_this_cp_rank" in line for line in lines)
        assert breaks == result.is_finding == (release != bridge)
